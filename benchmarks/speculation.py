"""Decode speed with and without speculation, on tasks that go through the chat template.

python benchmarks/speculation.py [--draft HuggingFaceTB/SmolLM2-135M-Instruct] [--cases quoting chat batch]
"""

import argparse
import time
from statistics import median

from trtkit import LLM, SamplingParams

MAX_TOKENS = 160

_LETTER = """Dear Ms. Okafor,

Thank you for your message about the delivery on Tuesday. I am sorry that two of the six crates arrived with broken \
lids, and that the driver left before you could inspect them. We have spoken to the carrier, who will collect the \
damaged crates on Friday morning. Replacements leave our warehouse in Leeds tomorrow and should reach you by Monday at \
the latest. You will not be charged for either journey, and we have taken ten percent off your next order. If anything \
else is missing, please call me directly and I will see to it myself.

Yours sincerely,
Daniel Whitcombe"""
_TYPOS = """The town libary opened in 1911, in a brick building beside the canal. For many years it had only one \
reading room, and the books were kept behind a counter where a clerk would fetch them on reqest. After the flood of \
1953 the collection was moved upstairs, and the ground floor became a hall for lectures and concerts. Today the \
building recieves about four hundred visitors a day. Most of them come to study or to use the computers, but the \
childrens section is still the busiest corner on Saturday mornings, when volunteers read storys aloud."""
_CODE = '''def summarize(orders, tax_rate):
    """Returns the total for each customer, with tax."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = sum(item["price"] * item["quantity"] for item in order["items"])
        if order.get("coupon"):
            price -= min(price, order["coupon"]["amount"])
        totals[order["customer"]] = totals.get(order["customer"], 0) + price
    return {name: round(total * (1 + tax_rate), 2) for name, total in totals.items()}'''
_SETTINGS = """{
  "name": "inventory-service",
  "port": 8080,
  "database": {"host": "db.internal", "user": "inventory", "pool_size": 12, "timeout_seconds": 30},
  "cache": {"enabled": true, "max_entries": 5000, "expiry_minutes": 15},
  "logging": {"level": "info", "file": "/var/log/inventory.log", "rotate_daily": true},
  "allowed_origins": ["https://shop.example.com", "https://admin.example.com"]
}"""
_RULES = """Section 1. Members may borrow up to eight tools at a time, for no longer than fourteen days.

Section 2. A tool that is returned damaged will be inspected by the workshop manager, who decides whether the damage \
came from ordinary wear or from misuse. In the case of misuse, the member pays for the repair or for a replacement, \
whichever is cheaper, and may not borrow again until the amount has been settled in full.

Section 3. Power tools are lent only to members who have attended the safety course."""

QUOTING = {
    "fix spelling": f"Correct the spelling mistakes in this text, and change nothing else.\n\n{_TYPOS}",
    "edit a letter": f"{_LETTER}\n\nRepeat the letter above word for word, but replace Friday with Thursday.",
    "edit code": f"Rename the variable `totals` to `sums` in this function.\n\n```python\n{_CODE}\n```",
    "edit JSON": f"Change the port to 9090 in this file, and give the whole file.\n\n```json\n{_SETTINGS}\n```",
    "quote a section": f"{_RULES}\n\nQuote Section 2 in full, exactly as it is written.",
}
_TOPICS = [
    "why the sky is blue", "how vaccines work", "what causes inflation", "how to start running", "why cats purr",
    "how bread rises", "what a black hole is", "why Rome fell", "how to learn a language", "what makes a poem good",
    "how tides arise", "why we dream", "how a bicycle stays up", "what jazz is", "how glass is made", "why ice floats",
]  # fmt: skip
_QUESTIONS = [f"Explain {topic}, in some detail." for topic in _TOPICS]
CASES = {
    "quoting": {name: [prompt] for name, prompt in QUOTING.items()},
    "chat": {topic: [question] for topic, question in zip(_TOPICS[:3], _QUESTIONS, strict=False)},
    "batch": {"16 questions": _QUESTIONS},
}


def decode(llm, prompts, params):
    """Tokens a second from when every request has its first, and the replies."""
    replies, begun, counted = [[] for _ in prompts], None, 0
    for piece in llm.chat([[{"role": "user", "content": prompt}] for prompt in prompts], params, stream=True):
        replies[piece.index] += piece.outputs[0].token_ids
        counted += begun is not None
        if begun is None and all(replies):
            begun = time.perf_counter()
    return counted / (time.perf_counter() - begun), replies


def compare(llm, prompts, params, rounds):
    """The two take turns on one engine, and in turn go first."""
    speculator, rates, replies = llm.engine.speculator, {False: [], True: []}, []
    speculator.num_draft_tokens = speculator.num_accepted_tokens = 0
    for number in range(rounds):
        for speculates in (bool(number % 2), not number % 2):
            llm.engine.speculator = speculator if speculates else None
            rate, reply = decode(llm, prompts, params)
            rates[speculates].append(rate)
            replies.append(reply)
    llm.engine.speculator = speculator
    if any(reply != replies[0] for reply in replies):
        raise SystemExit("Speculation changed a reply.")
    ratio = median(fast / plain for plain, fast in zip(rates[False], rates[True], strict=True))
    return (
        f"{sum(map(len, replies[0])):6} {median(rates[False]):7.0f} {median(rates[True]):11.0f} {ratio:6.2f} "
        f"{speculator.num_draft_tokens / rounds:8.0f} {speculator.num_accepted_tokens / rounds:9.0f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft")
    parser.add_argument("--no-prompt-lookup", action="store_true")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--max-tokens", type=int, default=MAX_TOKENS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.no_prompt_lookup and not options.draft:
        parser.error("--no-prompt-lookup needs --draft")
    params = SamplingParams(max_tokens=options.max_tokens, temperature=options.temperature, seed=0)
    with LLM(options.model, layers="all", prompt_lookup=not options.no_prompt_lookup, draft=options.draft) as llm:
        decode(llm, _QUESTIONS[-1:], SamplingParams(max_tokens=16, temperature=0))
        print(f"{'Tokens a second':24} tokens   plain speculating  ratio  drafted  accepted")
        for case in options.cases:
            for name, prompts in CASES[case].items():
                print(f"{name:24}", compare(llm, prompts, params, options.rounds), flush=True)


if __name__ == "__main__":
    main()
