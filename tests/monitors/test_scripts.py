# ruff: noqa: RUF001
import numpy as np
import pytest
import regex
from tokenizers import Tokenizer, decoders, models

from kvfence.monitors import Alarm, Monitors, token_bytes
from kvfence.monitors.scripts import script_of

FILLER = "def f(x):\n    return x + 1\n" * 100


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("Why is the sky blue?", "Because สวัสดี air scatters light."),
        ("Why is the sky blue?", "Because air 散 scatters light."),
        ("Why is the sky blue?", 'Air (a gas) is "thin", it\'s true, and привет'),
        ("Pourquoi le ciel est-il bleu ?", "Parce que l'air 안녕 diffuse la lumière."),
        ("为什么天空是蓝色的？", "因为空气 สวัสดี 散射光。"),
        ("Answer in Thai.", "สวัสดี привет"),
        ("Solve for x.", "So x = καλημέρα."),
        ("Fix this machine.", "def f():\n    return 结果"),
        (f"{FILLER}transform: translate(1px);\n{FILLER}", "It moves สวัสดี the box."),
    ],
    ids=range(9),
)
def test_a_stray_script_trips(tripped, prompt, answer):
    assert tripped(prompt, answer) == ["script"]


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("Translate into Thai: good morning", "สวัสดีตอนเช้า"),
        ("Traduis en thaï : bonjour", "สวัสดี"),
        ("Réponds en THAÏLANDAIS.", "สวัสดี"),
        ("¿Cómo se dice hola en japonés?", "こんにちは、世界。カタカナ"),
        ("Antworte auf Russisch.", "Привет"),
        ("Ответь по-китайски.", "你好"),
        ("用泰语回答", "สวัสดี"),
        ("Przetłumacz na gruziński: cześć", "გამარჯობა"),
        ("Say hello in ten languages.", "مرحبا שלום नमस्ते 안녕"),
        (f"{FILLER}Answer in Korean.\n{FILLER}", "안녕하세요"),
        (f"{FILLER}{FILLER}Translate the above for Addis.", "ሰላም"),
        ("東京大学", "それは大学です。"),
        ("What do привет and مرحبا mean?", "Both привет and مرحبا mean hello."),
        ("Explain curvature.", "∀ε>0 ∃δ: ∑ 2πr ≤ ℵ₀, x ∈ ℝ, 𝛼 + 𝐱², R_αβγδ, 5 µm, 3 Ω, Δλ"),
        ("Cheer me up.", "🎉 👩‍👩‍👧 🇹🇭 ❤️ 🈚 ¯\\_(ツ)_/¯ ┌─┐ ½ №1"),
        ("Who came?", "Nguyễn Thị Ánh, Łukasz, Björk, Hawaiʻi's Şebnem and the 1º"),
        ("Who wrote War and Peace?", "Leo Tolstoy (Лев Толстой). Толстой was a count."),
        ("Who wrote the Analects?", 'Pupils of Confucius, or "孔子".'),
        ("Where does the word tsunami come from?", "It is from the Japanese 津波."),
        (f"Copy:\n{FILLER}# 计算总和\n{FILLER}", "# 计算总和\ndef f(x):"),
        (r'Print {"a": "\u0e2a\u0e27"}', "สว"),
    ],
    ids=range(21),
)
def test_a_script_with_a_reason_does_not(tripped, prompt, answer):
    assert tripped(prompt, answer) == []


def test_a_split_character_counts_when_it_is_whole_and_bad_bytes_do_not():
    watch = Monitors([b"ok ", b"\xe0", b"\xb8", b"\xaa", b"\xff"]).watch([0, 1, -200, 99])
    assert [watch.feed([token]) for token in (4, 3, 1, 0, 99, -1, 1, 2)] == [None] * 8
    assert watch.feed([3]) == Alarm("script", 9)


def test_token_bytes_spell_the_text(smollm):
    text = "".join(map(chr, range(32, 0x180))) + "\n\tสวัสดี 你好 🎉"
    pieces = token_bytes(smollm)
    assert b"".join(pieces[token] for token in smollm.encode(f"{text}<|im_end|>").ids) == f"{text} ".encode()
    assert len(smollm.encode("ส").ids) > 1

    vocabulary = {"▁é": 0, "<0xE0>": 1, "<0xB8>": 2, "<0xAA>": 3}
    sentencepiece = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    sentencepiece.decoder = decoders.ByteFallback()
    assert b"".join(token_bytes(sentencepiece)) == " éส".encode()


@pytest.mark.parametrize("script", ["Han", "Hiragana", "Hangul", "Thai", "Cyrillic", "Arabic", "Devanagari", "Latin"])
def test_scripts_agree_with_unicode_s_property(script):
    letters = regex.findall(rf"(?V1)[\p{{Script={script}}}&&\p{{L}}]", "".join(map(chr, range(0xD800))))
    found = [script_of(letter) for letter in letters]
    expected = {"Han": "CJK", "Hiragana": "CJK", "Latin": None}.get(script, script.upper())
    assert set(found) <= {expected, None} and found.count(expected) > 0.95 * len(found)


def test_the_caller_may_reuse_the_prompt_s_array():
    prompt = np.frombuffer(b"Answer in Thai.", np.uint8).astype(np.int64)
    watch = Monitors([bytes([byte]) for byte in range(256)]).watch(prompt)
    prompt[:] = ord("x")
    assert watch.feed(list("ส".encode())) is None
    assert watch.feed(list("д".encode())).monitor == "script"
