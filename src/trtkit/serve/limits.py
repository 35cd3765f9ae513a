"""The servers' defaults, and what one request may ask. A schema's limits are in `runtime/guided/schema_text.py`."""

DEFAULT_HOST = "127.0.0.1"
DEFAULT_HTTP_PORT, DEFAULT_GRPC_PORT, DEFAULT_METRICS_PORT = 8000, 8001, 8002
DEFAULT_DRAIN_SECONDS = 30
DEFAULT_MAX_QUEUE = 1024
DEFAULT_MAX_BODY_BYTES = 4 * 2**20
MAX_JSON_VALUES = 2**17  # in a body, apart from token ids: a conversation of 10,000 tool calls has fewer
# Each is looked for after every token, in the thread that all clients share.
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGIT_BIASES = 1024  # each is added after every token, in that thread
MAX_PROMPT_LOGPROBS = 2**20  # scored tokens and their alternatives, of 100 to 200 bytes each
MAX_TOKENIZED = 2**18  # by /tokenize and /detokenize, unless the engine takes more
MAX_PROMPT_TOKENS = 2**22  # counted once for each reply, which keeps its own copy
MAX_BACKLOG = 2**23  # generated tokens and their alternatives, of 12 bytes each, that wait to be sent
