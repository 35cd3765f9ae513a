"""What one request may ask of either server. Those of a JSON schema are in `runtime/guided/grammar.py`."""

DEFAULT_MAX_QUEUE = 1024
DEFAULT_MAX_BODY_BYTES = 4 * 2**20
MAX_JSON_VALUES = 2**17  # in a body, apart from token ids: a conversation of 10,000 tool calls has fewer
# Each is looked for after every token, in the thread that all clients share.
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_PROMPT_TOKENS = 2**22  # counted once for each reply, which keeps its own copy
MAX_BACKLOG = 2**23  # generated tokens and their alternatives, of 12 bytes each, that wait to be sent
