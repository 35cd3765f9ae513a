import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.tiny_tokenizers import byte_level, save_tokenizer, sentencepiece
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.text.detokenizer import Detokenizer
from trtkit.runtime.text.tokenizer import Tokenizer

texts = st.lists(st.sampled_from([" ", " the", "a", "é", "你好", "🙂", "\n", "END!", "EN", "�"])).map("".join)


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def tokenizer(request, tmp_path_factory):
    return Tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param))


@pytest.fixture(scope="module")
def bytes_tokenizer(tmp_path_factory):
    return Tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer")))


def streamed(tokenizer, tokens, continues=False, **options):
    detokenizer, pieces = Detokenizer(tokenizer, SamplingParams(**options), continues), []
    for token in tokens:
        pieces.append(detokenizer.push(token))
        if detokenizer.stopped:
            break
    return [*pieces, detokenizer.flush()]


@given(text=texts)
def test_pieces_join_to_the_text(tokenizer, text):
    assert "".join(streamed(tokenizer, tokenizer.encode(text))) == text


@given(text=texts, stops=st.lists(st.sampled_from(["END!", "ND", "好🙂", "\n\n", "e a"]), min_size=1, max_size=2))
def test_no_part_of_a_stop_string_leaks(tokenizer, text, stops):
    result = "".join(streamed(tokenizer, tokenizer.encode(text), stop=stops))
    assert result == text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def test_text_is_not_held_longer_than_its_character(tokenizer):
    pieces = streamed(tokenizer, tokenizer.encode("a the🙂你好"))
    assert [piece for piece in pieces if piece] == ["a", " the", "🙂", "你", "好"]


def test_a_reply_cut_inside_a_character_keeps_the_characters_before(tokenizer):
    tokens = tokenizer.encode("a🙂🙂")[:-3]
    assert (
        Detokenizer(tokenizer, SamplingParams(), False).whole(tokens) == "".join(streamed(tokenizer, tokens)) == "a🙂�"
    )


def test_a_continuation_keeps_its_first_space(tokenizer):
    last = tokenizer.encode("a the")[-1:]
    assert "".join(streamed(tokenizer, last, continues=True)) == " the"
    assert Detokenizer(tokenizer, SamplingParams(), continues=True).whole(last) == " the"


@given(tokens=st.lists(st.integers(0, 270)) | st.lists(st.integers(130, 190), min_size=150), skips=st.booleans())
def test_any_tokens_stream_to_their_whole_text(bytes_tokenizer, tokens, skips):
    whole = bytes_tokenizer.decode([token for token in tokens if not (skips and token in bytes_tokenizer.special_ids)])
    assert "".join(streamed(bytes_tokenizer, tokens, True, skip_special_tokens=skips)) == whole


def test_special_tokens_are_shown_on_request(bytes_tokenizer):
    tokens = bytes_tokenizer.encode("a<turn>")
    assert "".join(streamed(bytes_tokenizer, tokens)) == "a"
    assert "".join(streamed(bytes_tokenizer, tokens, skip_special_tokens=False)) == "<s>a<turn>"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<turn>", "a\n"),
        ("\n<turn>the", "a"),
        ("<turn>END", "a\nthe "),
        ("turn", "a\nthe END!"),
        ("!</s>a", "a\nthe END!"),
    ],
)
def test_a_stop_string_may_spell_a_special_token_that_is_not_shown(bytes_tokenizer, stop, expected):
    assert (
        "".join(streamed(bytes_tokenizer, bytes_tokenizer.encode("a\n<turn>the <turn>END!</s>"), stop=stop)) == expected
    )
