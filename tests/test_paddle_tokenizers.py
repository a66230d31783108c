"""PaddleNLP's tokenizers and chat template, against its own results and cases worked by hand."""

import base64
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
from jinja2.exceptions import SecurityError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mlxq.checkpoint.jsonfile import read_json
from mlxq.checkpoint.tokenizer import load_tokenizer
from mlxq.errors import ArgumentError, CheckpointError

TESTS = Path(__file__).parent
RANKS, PIECES = "checkpoints/paddle-llama-per-tensor", "vocabularies/paddle-sentencepiece"
TEXTS = ["naïve 日本語 🙂\n\n  indented , spaced .", "it's 1234567\r\n\ttab"]
# A byte-level vocabulary in which "hi" is 256 and " hi" is 257.
VOCABULARY = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["hi", "Ġhi"]  # noqa: RUF005
IDS = {token: number for number, token in enumerate(VOCABULARY)}


def copy(name, folder):
    for path in (TESTS / name / "model").iterdir():
        if path.suffix in (".json", ".model"):
            shutil.copyfile(path, folder / path.name)
    return folder


def update(path, **entries):
    path.write_text(json.dumps((read_json(path) if path.exists() else {}) | entries))


def load(folder):
    return load_tokenizer(folder, read_json(folder / "config.json"))


def chat(tokenizer, *turns, **options):
    messages = [{"role": role, "content": content} for role, content in turns]
    options.setdefault("add_generation_prompt", True)
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)


def streamed(tokenizer, ids):
    detokenizer, text = tokenizer.detokenizer, ""
    for token in ids:
        detokenizer.add_token(token)
        text += detokenizer.last_segment
    detokenizer.finalize()
    return text + detokenizer.last_segment


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", [RANKS, PIECES])
def test_matches_paddlenlp(tmp_path, name, encoding):
    for path in copy(name, tmp_path).glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding)
    check = read_json(TESTS / name / "about.json")["tokenizer_check"]
    tokenizer = load(tmp_path)
    assert tokenizer.encode(check["text"]) == check["ids"]
    assert tokenizer.encode(check["text"], add_special_tokens=False) == check["ids"][1:]
    assert tokenizer.decode(check["ids"], skip_special_tokens=True) == check["text"]
    assert tokenizer.has_chat_template
    render, messages = tokenizer.apply_chat_template, check["messages"]
    assert render(messages, add_generation_prompt=True, tokenize=False) == check["prompt"]
    assert render(messages, add_generation_prompt=True) == check["prompt_ids"]


@pytest.mark.parametrize(
    ("name", "size", "start", "ends"), [(RANKS, 576, 320, {321, 329}), (PIECES, 384, 1, {2})]
)
def test_special_tokens_and_decoding(tmp_path, name, size, start, ends):
    (copy(name, tmp_path) / "generation_config.json").unlink()
    tokenizer = load_tokenizer(tmp_path, {"model_type": "llama"})
    assert (len(tokenizer), tokenizer.bos_token_id, tokenizer.eos_token_ids) == (size, start, ends)
    for text in TEXTS:
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert tokenizer.decode(ids) == streamed(tokenizer, ids) == text


@pytest.mark.parametrize(("name", "size"), [(RANKS, 576), (PIECES, 384)])
def test_settings_and_added_tokens(tmp_path, name, size):
    settings = copy(name, tmp_path) / "tokenizer_config.json"
    update(settings, add_bos_token=False, added_tokens_decoder={size + 1: {"content": "<b>"}})
    with pytest.raises(CheckpointError, match="added token '<b>'"):
        load(tmp_path)
    update(tmp_path / "added_tokens.json", **{"<a>": size})
    update(settings, pad_token="<b>")
    tokenizer = load(tmp_path)
    assert tokenizer.encode("<b><a>") == [size + 1, size]
    assert streamed(tokenizer, [size]) == tokenizer.decode([size]) == "<a>"


def test_sentencepiece_encodes_each_piece_on_its_own():
    folder = TESTS / PIECES / "model"
    stock = sentencepiece.SentencePieceProcessor(str(folder / "sentencepiece.bpe.model"))
    first, second = map(stock.encode, TEXTS)
    assert load(folder).encode("</s><s>".join(TEXTS)) == [1, *first, 2, 1, *second]


def test_ranks_worked_by_hand(tmp_path):
    tokens = [bytes([byte]) for byte in range(256)] + [b"bc", b"ab", b"bcd", b"xyz", b"34"]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (copy(RANKS, tmp_path) / "tokenizer.model").write_text("".join(lines))
    tokenizer = load(tmp_path)
    for text, ids in {
        "abcd": [97, 258],  # bc outranks ab
        "xyz": [259],  # a whole word needs no merges
        "1234": [49, 50, 51, 52],  # digits go in threes
        "e\u0301": [0xC3, 0xA9],  # NFC
        "<|reserved_special_token_0|><|reserved_special_token_4|><|eot_id|>": [263, 269, 270],
        "<|reserved_special_token_250|>": [261 + 255],
    }.items():
        assert tokenizer.encode(text) == [261, *ids]


def test_qwen2(tmp_path):
    update(tmp_path / "config.json", model_type="qwen2", dtype="bfloat16")
    update(tmp_path / "vocab.json", **IDS)
    (tmp_path / "merges.txt").write_text("#version: 0.2\nh i\nĠ hi\n", "utf-8")
    added = {"<|endoftext|>": 258, "<|im_start|>": 259, "<|im_end|>": 260}
    update(
        tmp_path / "tokenizer_config.json",
        tokenizer_class="Qwen2Tokenizer",
        chat_template="overruled",
        added_tokens_decoder={n: {"content": t, "special": True} for t, n in added.items()},
    )
    update(tmp_path / "chat_template.json", query="<|im_start|>{{query}}<|im_end|>")
    tokenizer = load(tmp_path)
    assert tokenizer.encode(chat(tokenizer, ("user", "hi hi"))) == [259, 256, 257, 260]
    assert tokenizer.eos_token_ids == {258, 260}
    assert streamed(tokenizer, tokenizer.encode(TEXTS[0])) == TEXTS[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_ordinary_tokenizer_is_left_to_transformers(tmp_path, encoding):
    ordinary = Tokenizer(models.BPE(IDS, [("h", "i"), ("Ġ", "hi")]))
    ordinary.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    ordinary.decoder = decoders.ByteLevel()
    ordinary.save(str(copy(RANKS, tmp_path) / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("[{{ messages[0].content }}]")
    update(tmp_path / "chat_template.json", chat_template="[{{ messages[0].content }}]")
    for path in [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), encoding)
    tokenizer = load(tmp_path)
    assert tokenizer.encode("hi hi", add_special_tokens=False) == [256, 257]
    assert chat(tokenizer, ("user", "hi")) == "[hi]"


def with_template(folder, **parts):
    (copy(PIECES, folder) / "chat_template.json").write_text(json.dumps(parts))
    return load(folder)


def test_template_variables(tmp_path):
    tokenizer = with_template(
        tmp_path,
        conversation=["{{index}}/{{length}} {{is_first}} {{is_last}} {{user}} ", "{{bot}}\n"],
        query="{% if not is_training %}\n{{index}} {{query}}\n  {% endif %}",
    )
    turns = zip(["user", "assistant"] * 3, "abcde", strict=False)
    assert chat(tokenizer, *turns) == "0/3 True False a b\n1/3 False False c d\n2 e\n"


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        ("<{{ system or 'default' }}>", "<Be brief.>Q:hi"),
        ("<fixed>", "<fixed>Q:Be brief.\n\nhi"),
        ("{% if system %}<flag>{% endif %}", "<flag>Q:Be brief.\n\nhi"),
    ],
)
def test_a_system_message_is_never_dropped(tmp_path, system, expected):
    tokenizer = with_template(tmp_path, system=system, query="Q:{{query}}")
    assert chat(tokenizer, ("system", "Be brief."), ("user", "hi")) == expected


def test_messages_that_do_not_alternate(tmp_path):
    tokenizer = with_template(
        tmp_path, conversation=["({{user}})", "[{{bot}}]"], query="{{query}}?"
    )
    question, answer = ("user", "q"), ("assistant", "a")
    assert chat(tokenizer, answer, question, ("system", "s")) == "()[a]q\n\ns?"
    assert chat(tokenizer, ("user", [{"type": "text", "text": "q"}])) == "q?"
    closed = {"add_generation_prompt": False}
    assert chat(tokenizer, question, answer, **closed) == "(q)[a]"
    assert chat(tokenizer, question, answer, continue_final_message=True, **closed) == "q?a"
    for last in (answer, ("tool", "42"), ("user", [{"type": "image"}])):
        with pytest.raises(ArgumentError):
            chat(tokenizer, question, last)


def test_templates_run_in_the_sandbox(tmp_path):
    tokenizer = with_template(tmp_path, query="{{ query.__class__.__mro__ }}")
    with pytest.raises(SecurityError):
        chat(tokenizer, ("user", "hi"))


LFS = "version https://git-lfs.github.com/spec/v1\n"


@pytest.mark.parametrize(
    ("name", "file", "content", "cause"),
    [
        (RANKS, "tokenizer.model", "AA== 0\nAQ=", "line 2"),
        (RANKS, "tokenizer.model", "AA== 0\nAQ== 2\n", "skips or repeats"),
        (RANKS, "tokenizer.model", "", "every byte"),
        (RANKS, "tokenizer.model", LFS, "Git LFS"),
        (PIECES, "sentencepiece.bpe.model", "junk", "not a SentencePiece model"),
        (PIECES, "sentencepiece.bpe.model", "", "not a SentencePiece model"),
        (PIECES, "sentencepiece.bpe.model", LFS, "Git LFS"),
        (PIECES, "chat_template.json", '{"query": "{% if"}', "not valid Jinja"),
        (PIECES, "chat_template.json", '{"conversation": ["one"]}', "pair of texts"),
    ],
)
def test_damaged_files_are_named(tmp_path, name, file, content, cause):
    (copy(name, tmp_path) / file).write_text(content)
    with pytest.raises(CheckpointError, match=f"{file}.*{cause}"):
        load(tmp_path)


def test_a_vocabulary_that_transformers_overlooks_is_not_replaced_by_an_empty_one(tmp_path):
    (copy(PIECES, tmp_path) / "sentencepiece.bpe.model").rename(tmp_path / "other.model")
    with pytest.raises(CheckpointError, match="no tokenizer"):
        load(tmp_path)
