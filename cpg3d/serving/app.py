"""The routes of `cpg3d serve`. Neither uploads nor results are stored."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, File, Form, HTTPException, Query, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from cpg3d.config.mesh_size import check_mesh_size
from cpg3d.config.schema import MAX_PHOTOS_PER_OBJECT
from cpg3d.errors import UserError
from cpg3d.inference.export import encode_png
from cpg3d.inference.model_options import select_model_options
from cpg3d.inference.reconstructor import Reconstructor
from cpg3d.serving.limits import MAX_UPLOAD_BYTES, RequestLimitMiddleware
from cpg3d.serving.page_data import PNG_COMPRESS_LEVEL, build_page_data, build_photo_preview, render_example_photo
from cpg3d.serving.schemas import ErrorResponse, ReconstructQuery, Record
from cpg3d.version import __version__

STATIC_PATHS = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
MEDIA_TYPES = {"glb": "model/gltf-binary", "obj": "model/obj", "stl": "model/stl", "png": "image/png"}
DEFAULT_MEDIA_TYPE = "application/octet-stream"
ERROR_STATUS_CODES = (400, 408, 413, 422, 429)
CLIENT_CLOSED_STATUS_CODE = 499
"""nginx's code for a request whose client has disconnected. No client receives it."""

FiniteBox = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
BOXES_ADAPTER = TypeAdapter(list[FiniteBox | None])

PhotosField = Annotated[
    list[UploadFile], File(max_length=MAX_PHOTOS_PER_OBJECT, description="one or more photos of one object")
]
BoxesField = Annotated[str | None, Form(description="a JSON list with null or [left, top, right, bottom] per photo")]


def create_app(model: Reconstructor, meshes: Path | None = None) -> FastAPI:
    """`meshes` is the directory of the bank's source meshes. It is not a request option, since it names local files."""
    model.reconstruct_objects([], meshes=meshes)
    # FastAPI's documentation pages are disabled because they load scripts from other hosts.
    app = FastAPI(title="cpg3d", version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(RequestLimitMiddleware)

    # One thread runs the model, so requests are serialized and the event loop stays responsive.
    executor = ThreadPoolExecutor(max_workers=1)
    example_photo = render_example_photo()
    added_count = sum(item.split == "added" for item in model.predictor.bank_items)
    # Warm up, so that the first request does not pay for lazy initialization.
    with suppress(UserError):
        executor.submit(lambda: build_page_data(model.reconstruct(example_photo, meshes=meshes))).result()

    @app.exception_handler(UserError)
    async def handle_user_error(_: Request, error: UserError) -> Response:
        return JSONResponse({"detail": str(error)}, HTTPStatus.BAD_REQUEST)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        details = error.errors()[0]
        if details["type"] == "too_long":
            photo_count = details["ctx"]["actual_length"]
            details["msg"] = f"an object takes at most {MAX_PHOTOS_PER_OBJECT} photos, not {photo_count}"
        # The location starts with "query" or "body".
        parameter = ".".join(map(str, details["loc"][1:]))
        return JSONResponse({"detail": f"{parameter}: {details['msg']}"}, HTTPStatus.UNPROCESSABLE_ENTITY)

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return await get_static_file("page.html")

    @app.get("/static/{name}", include_in_schema=False)
    async def get_static_file(name: str) -> Response:
        if name not in STATIC_PATHS:
            raise HTTPException(HTTPStatus.NOT_FOUND)
        # After an upgrade, a cached script would not fit the new page.
        return FileResponse(STATIC_PATHS[name], headers={"Cache-Control": "no-cache"})

    @app.get("/example.png", include_in_schema=False)
    async def get_example_photo() -> Response:
        return Response(encode_png(example_photo, compress_level=PNG_COMPRESS_LEVEL), media_type=MEDIA_TYPES["png"])

    @app.post("/preview", include_in_schema=False)
    async def create_preview(request: Request, photo: UploadFile) -> Response:
        return await wait_for_response(request, executor.submit(process_preview_request, photo))

    # `name` determines the operation id in /openapi.json.
    @app.get("/health", name="health")
    async def get_health() -> dict[str, Any]:
        """Describe the loaded model. This route also responds while other requests are queued."""
        predictor = model.predictor
        return {
            "status": "ok",
            "resolution": predictor.config.resolution,
            "classes": predictor.record.classes,
            "bank": len(predictor.bank_items),
            "added": added_count,
            "matches": predictor.can_match,
            "limits": {"photos": MAX_PHOTOS_PER_OBJECT, "upload_bytes": MAX_UPLOAD_BYTES},
        }

    @app.post(
        "/v1/reconstruct",
        name="reconstruct",
        response_model=Record,
        responses={status_code: {"model": ErrorResponse} for status_code in ERROR_STATUS_CODES},
    )
    async def reconstruct_object(
        request: Request, photos: PhotosField, query: Annotated[ReconstructQuery, Query()], boxes: BoxesField = None
    ) -> Response:
        """Return the record of one object's reconstruction, or with `format`, the file."""
        model_options: dict[str, Any] = select_model_options(query) | {"meshes": meshes}
        try:
            check_mesh_size(query.size, [query.format], height=query.height, max_faces=query.max_faces)
            model.reconstruct_objects([], **model_options)
        except UserError as error:
            raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, str(error)) from None
        job = executor.submit(process_request, model, model_options, photos, boxes, query)
        return await wait_for_response(request, job)

    return app


async def wait_for_response(request: Request, job: Future[Response]) -> Response:
    """Return the result of `job`, or cancel it if the client disconnects before it starts."""
    response = asyncio.wrap_future(job)
    disconnect = asyncio.create_task(wait_for_disconnect(request))
    futures: list[asyncio.Future[Any]] = [response, disconnect]
    try:
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect.cancel()
        job.cancel()
    if job.cancelled():
        return Response(status_code=CLIENT_CLOSED_STATUS_CODE)
    # A job that has started reads the uploads, which are closed when this returns.
    return await response


async def wait_for_disconnect(request: Request) -> None:
    """The request's body must have been read already."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


@contextmanager
def name_upload_in_errors(upload: UploadFile) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        cause = str(error).removeprefix("the image: ")
        raise UserError(f"{upload.filename}: {cause}") from None


def process_preview_request(upload: UploadFile) -> Response:
    with name_upload_in_errors(upload):
        return JSONResponse(build_photo_preview(upload.file))


def process_request(
    model: Reconstructor,
    model_options: dict[str, Any],
    uploads: list[UploadFile],
    boxes_json: str | None,
    query: ReconstructQuery,
) -> Response:
    photos = []
    for upload, box in zip(uploads, parse_boxes(boxes_json, len(uploads)), strict=True):
        with name_upload_in_errors(upload):
            photos.append(model.preprocessor.preprocess_image(upload.file, box=box))
    (result,) = model.reconstruct_objects([photos], **model_options)

    if query.format:
        return Response(
            result.encode_file(query.format, query.size, height=query.height, max_faces=query.max_faces),
            headers={"Content-Disposition": f'attachment; filename="shape.{query.format}"'},
            media_type=MEDIA_TYPES.get(query.format, DEFAULT_MEDIA_TYPE),
        )
    result.require_nonempty()
    record = {"photos": [upload.filename for upload in uploads], "files": []} | result.record()
    if query.pictures:
        record["pictures"] = build_page_data(result)
    return JSONResponse(record)


def parse_boxes(boxes_json: str | None, photo_count: int) -> list[FiniteBox | None]:
    """Return a box or None for each photo."""
    if not boxes_json:
        return [None] * photo_count
    try:
        boxes = BOXES_ADAPTER.validate_json(boxes_json)
    except ValidationError as error:
        raise UserError(f"boxes: {error.errors()[0]['msg']}") from None
    if len(boxes) != photo_count:
        raise UserError(f"boxes: expected {photo_count} entries, one for each photo, not {len(boxes)}")
    return boxes
