"""The settings of huggingface_hub, which it reads from the environment."""

MAX_TIMEOUT_SECONDS = 24 * 3600


def clamp_hub_timeouts() -> None:
    """Call before a download. Users disable a timeout with a very large value, which overflows the client's epoll."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)
