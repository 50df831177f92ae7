from nodefabric._libnf.core import Contact
from nodefabric.sync import JoinedEndpoint

def close_unless_exit_fails(
    endpoint: JoinedEndpoint, watchers: list[Contact], context: int, farewell: int
) -> bool:
    """Once the process exits with 0, send each watcher an empty message tagged `farewell`, and close.

    Returns False, having done nothing, if the C library has no `on_exit`.
    """
