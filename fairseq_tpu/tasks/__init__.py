"""How each family of tasks fills a batch shape."""


def register() -> None:
    """Let the stock names of the tasks that we replace resolve to ours."""
