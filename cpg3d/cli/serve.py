"""Serve a web page that reconstructs uploaded photos, and the HTTP endpoint that it calls."""

from collections.abc import Sequence

import cpg3d
from cpg3d.cli.parsing import parse_options
from cpg3d.config.commands import ServeOptions
from cpg3d.errors import require_extra
from cpg3d.runtime.console import console
from cpg3d.runtime.processes import tune_allocator


def parse_arguments(argv: Sequence[str]) -> ServeOptions:
    return parse_options(ServeOptions, argv, "cpg3d serve", __doc__)


def main(argv: Sequence[str]) -> None:
    options = parse_arguments(argv)
    tune_allocator()
    with require_extra("serve"):
        from cpg3d.serving.app import create_app
        from cpg3d.serving.server import format_server_url, open_listener, run_server

    app = create_app(cpg3d.load(options.run), options.meshes)
    listener = open_listener(options.host, options.port)
    console.print(f"serving {options.run} at {format_server_url(options.host, listener)}")
    run_server(app, listener)
