"""What is measured, and the settings that each engine is tried with."""

import inspect
import pkgutil
import random
from dataclasses import dataclass, field, replace
from pathlib import Path

from trtkit.runtime.text.tokenizer import Tokenizer

OURS = "trtkit"
PEERS = ("llama.cpp", "ik_llama.cpp", "OpenVINO", "CTranslate2", "transformers")
MOST_ROUNDS = {"transformers": 2}  # which would otherwise take most of the time
SMALL, SMALLER = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GPT2, GRANITE = "openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"
# What llama.cpp runs beside each of trtkit's formats. Q4_K is only for widths that are multiples of 256.
GGUF_TYPES = {"int8": ("Q8_0",), "int4": ("Q4_0", "Q4_K_S")}
GROUP = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
# From Python's own library: code with and without prose, each longer than the reply.
EDITED = ["colorsys.rgb_to_hls", "string.capwords", "base64.b64encode", "fnmatch.filter", "textwrap.shorten"]


@dataclass(frozen=True)
class Aside:
    """Timed in the same rounds for comparison, and left out of the row's ratio."""

    title: str
    engine: str = OURS
    settings: dict = field(default_factory=dict)
    change: dict = field(default_factory=dict)  # of the row


@dataclass(frozen=True)
class Row:
    title: str
    requests: int
    prompt: int  # tokens, or 0 for a request to edit a function
    reply: int
    figures: tuple[str, ...] = ("prefill", "decode")
    model: str = SMALL
    quant: str | None = "int8"  # None keeps the source's own format
    layers: str = "all"
    shared: int = 0  # leading tokens that all prompts have in common
    temperature: float = 0
    top_p: float = 1
    threads: int | None = None
    peers: tuple[str, ...] = ("llama.cpp",)
    asides: tuple[Aside, ...] = ()

    def settings_of(self, engine, files, ik_llama):
        """The fastest counts. `files` is the folder of the engine's own files for the model."""
        if engine == OURS:
            return [{"prompt_lookup": not self.prompt}]
        if engine == "llama.cpp":
            one_cache = [{"flash_attention": True, "unified": True}] if self.requests > 1 and not self.shared else []
            choices = [{"flash_attention": True}, {"flash_attention": False}, *one_cache]
            return [{"file": path.name, **choice} for path in sorted(files.glob("*.gguf")) for choice in choices]
        if engine == "ik_llama.cpp":
            return [{"file": path.name, "program": str(ik_llama)} for path in sorted(files.glob("*.gguf"))]
        if engine == "OpenVINO":
            # It rounds activations to 8 bits in groups, and larger groups than its default are faster.
            paged = [{GROUP: 64}, {GROUP: 320}, {GROUP: 320, "INFERENCE_PRECISION_HINT": "f32"}]
            if self.shared:
                return [settings | {"prefix_cache": True} for settings in paged]
            return [*paged, {GROUP: 64, "paged": False, "KV_CACHE_PRECISION": "bf16"}]
        if engine == "CTranslate2":
            # It takes MKL, which is what packs, only on Intel, and is right to. It takes AVX-512 only when told.
            widest = {"CT2_FORCE_CPU_ISA": "AVX512"} if cpu_has("avx512bw") else {}
            return [{"CT2_PACKED_GEMM": "1", "CT2_CPU_ALLOCATOR_CACHE_MB": "1024", **widest}]
        return [{"dtype": "bfloat16" if cpu_has("bf16") else "float32"}]

    def job(self, engine_folder, vocab_size, number):
        """Every engine gets the same job in a round, and no round repeats a prompt."""
        if self.prompt:
            shared = random.choices(range(vocab_size), k=self.shared)
            own = self.prompt - self.shared
            prompts = [shared + random.choices(range(vocab_size), k=own) for _ in range(self.requests)]
        else:
            prompts = [edit_request(Tokenizer(engine_folder), number)]
        sampling = {"temperature": self.temperature, "top_p": self.top_p}
        return {"prompts": prompts, "reply": self.reply, "shared": self.shared, **sampling}


def cpu_has(feature):
    return feature in Path("/proc/cpuinfo").read_text()


def edit_request(tokenizer, number):
    source = inspect.getsource(pkgutil.resolve_name(EDITED[number % len(EDITED)]))
    text = f"Rename this function to `helper`, and give the whole function back.\n\n```python\n{source}```"
    return tokenizer.encode(tokenizer.render_chat([{"role": "user", "content": text}]), add_special_tokens=False)


def target(title, requests, prompt, reply, figure, peers=PEERS, **options):
    return Row(title, requests, prompt, reply, (figure,), peers=peers, **options)


def long_context(length):
    aside = Aside("`--kv-cache int8`", settings={"kv_cache": "int8"})
    return Row(f"SmolLM2-135M, context of {length:,}", 1, length, 65, model=SMALLER, asides=(aside,))


def alone_and_batched(key, title, **options):
    alone = Row(title, 1, 256, 33, **options)
    batched = replace(alone, title=f"{title}, 16 requests", requests=16, prompt=4, reply=13, figures=("decode",))
    return {key: alone, f"{key}-16": batched}


def in_format(quant):
    return Aside(f"`{quant}`", settings={"prompt_lookup": False}, change={"quant": quant})


DEFAULT = {"quant": "int8", "layers": "ffn"}
FASTEST = ("llama.cpp", "ik_llama.cpp", "OpenVINO")
WITH_PROMPTS = tuple(peer for peer in PEERS if peer != "ik_llama.cpp")  # its benchmark takes no prompt
TARGETS = {
    **alone_and_batched("int8", "SmolLM2-360M `int8`", peers=PEERS, asides=(in_format("fp8"), in_format("none"))),
    **alone_and_batched("int4", "SmolLM2-360M `int4`", quant="int4", peers=FASTEST, asides=(in_format("nvfp4"),)),
    **alone_and_batched("1.7b-int8", "SmolLM2-1.7B `int8`", model=LARGER, peers=FASTEST),
    **alone_and_batched("1.7b-int4", "SmolLM2-1.7B `int4`", model=LARGER, quant="int4", peers=FASTEST),
    **alone_and_batched("granite", "Granite 3.1 1B-A400M `int8`", model=GRANITE),
    **{
        f"{key}-{quant}": Row(f"{title}'s layers, `{quant}`", 1, 256, 33, model=title.lower(), quant=quant)
        for key, title in (("qwen3.5", "Qwen3.5-9B"), ("nemotron-h", "Nemotron-H-8B"))
        for quant in ("int8", "int4")
    },
    "gpt-oss": Row("gpt-oss-20b's layers, MXFP4", 1, 256, 33, model="gpt-oss-20b", quant=None),
}
WIDE = {
    "edit": target(
        "A reply that edits its prompt", 1, 0, 97, "decode", WITH_PROMPTS,
        asides=(
            Aside("`--no-prompt-lookup`", settings={"prompt_lookup": False}),
            Aside("with its own prompt lookup", "OpenVINO", {"prompt_lookup": True}),
        ),
    ),
    "prefix": target(
        "16 requests that share 1,000 tokens", 16, 1016, 2, "prefill", WITH_PROMPTS, shared=1000,
        asides=(Aside("one request", change={"requests": 1}),),
    ),
    **alone_and_batched("bf16", "bfloat16", quant="none", asides=(Aside("the default", change=DEFAULT),)),
    **alone_and_batched("gpt2", "GPT-2", model=GPT2),
    **alone_and_batched("7b", "Llama 2 7B shape, 8 of 32 layers", model="7b-quarter"),
    **alone_and_batched("thread", "1 thread", threads=1),
    **{f"batch-{size}": Row(f"{size} requests", size, 16, 17) for size in (2, 4, 8, 32, 64)},
    **{f"context-{length}": long_context(length) for length in (4000, 8000)},
    # Random weights give nearly even odds. The low temperature leaves a few likely tokens, as a trained model has.
    **{
        f"top-p-{name}": Row(
            f"Top-p 0.9 of 151,936 tokens, {name}", 1, 64, 33, ("decode",), "0.5b", temperature=temperature, top_p=0.9,
            asides=(Aside("greedy", change={"temperature": 0, "top_p": 1}),),
        )
        for name, temperature in (("peaked", 0.12), ("flat", 1.0))
    },
}  # fmt: skip
ROWS = TARGETS | WIDE
