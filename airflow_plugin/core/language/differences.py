"""Whether a candidate reads and writes text as its reference does. The metrics, on the same tokens, cannot tell."""

import itertools
import re

from airflow_plugin.core.data.text.documents import TextDocument
from airflow_plugin.core.documents.evaluation import Finding
from airflow_plugin.core.language.tokenizers import Messages, TemplateError, TextTokenizer, shared_start

TRIAL_TEXTS = (
    "Hello, world! It's 12345678 o'clock, and we'll pay $1,000.50.",
    "def area(r):\n    return 3.14159 * r**2  # m²\n\n\nprint(area(10))",
    "Größe, naïve café; 你好世界。 Привет! 🙂",
    "I'M HERE...  and   THEY'RE not\t(yet)?!\n",
)
TRIAL_CHAT: Messages = [
    {"role": "user", "content": "What is the capital of France?"},
    {"role": "assistant", "content": "Paris."},
    {"role": "user", "content": "And of Italy?"},
]
_CONVERT_AGAIN = "Convert the model again from the same files, with a converter that knows it."
_TOKENS_SHOWN, _CHARACTERS_SHOWN = 6, 50


class Differences:
    """It keeps the first of each kind. Texts of Quantgate's own come first, since those may be shown to anyone."""

    def __init__(self, reference: TextTokenizer, candidate: TextTokenizer) -> None:
        self._reference, self._candidate = reference, candidate
        self._found: dict[str, Finding] = {}
        self._compare_ends()
        self._compare_starts(TRIAL_TEXTS[0], reference.encode(TRIAL_TEXTS[0]), candidate.encode(TRIAL_TEXTS[0]))
        for text in TRIAL_TEXTS:
            self._compare_tokens(text, is_own=True)
        for messages in (TRIAL_CHAT[:1], [{"role": "system", "content": "Be brief."}, *TRIAL_CHAT]):
            self._compare_chats(messages, asks_for_an_answer=True, is_own=True)

    def findings(self) -> list[Finding]:
        return list(self._found.values())

    def look_at(self, document: TextDocument) -> None:
        if document.messages is None:
            self._compare_tokens(document.text, is_own=False)
        else:
            self._compare_chats(document.messages, asks_for_an_answer=False, is_own=False)

    def _add(self, kind: str, evidence: str, is_own: bool = True) -> None:
        """The words of a finding may be sent to others, so the user's own text goes among its samples."""
        finding = Finding(
            code=f"different_{kind.replace(' ', '_')}",
            title=f"The candidate has another {kind}",
            evidence=f"{evidence}." if is_own else "It shows on a text of the dataset.",
            samples=[] if is_own else [evidence],
            next_step=_CONVERT_AGAIN,
        )
        self._found.setdefault(kind, finding)

    def _compare_ends(self) -> None:
        reference, candidate = self._reference, self._candidate
        if reference.end is not None and not (candidate.end in reference.stops and reference.end in candidate.stops):
            ends = [repr(side.text_of(side.end)) if side.end is not None else "none" for side in (reference, candidate)]
            self._add(
                "end token", f"A text ends with {ends[0]} for the reference, and with {ends[1]} for the candidate"
            )

    def _compare_starts(self, text: str, expected: list[int], actual: list[int], is_own: bool = True) -> None:
        """Compare what each side adds to the text's own tokens."""
        sides = ((self._reference, expected), (self._candidate, actual))
        starts = {side.start for side, _ in sides}
        leading = [list(itertools.takewhile(starts.__contains__, tokens)) for _, tokens in sides]
        added = [len(tokens) - len(side.encode(text, adds_special=False)) for side, tokens in sides]
        if leading[0] != leading[1]:
            begin = [side.pieces(tokens[: max(map(len, leading)) + 1]) for side, tokens in sides]
            words = (
                f"{text[:_CHARACTERS_SHOWN]!r} begins {begin[0]} for the reference, and {begin[1]} for the candidate"
            )
            self._add("start token", words, is_own)
        elif added[0] != added[1] and text == TRIAL_TEXTS[0]:
            end = [side.pieces(tokens[-2:]) for side, tokens in sides]
            self._add("end token", f"{text!r} ends {end[0]} for the reference, and {end[1]} for the candidate")

    def _compare_tokens(self, text: str, is_own: bool) -> None:
        if "tokenizer" in self._found:
            return
        sides = [(side, side.encode(text, adds_special=False)) for side in (self._reference, self._candidate)]
        if sides[0][1] != sides[1][1]:
            first = shared_start(sides[0][1], sides[1][1])
            some = [(side, tokens[first : first + _TOKENS_SHOWN]) for side, tokens in sides]
            shown: list[object] = [side.pieces(tokens) for side, tokens in some]
            shown = shown if shown[0] != shown[1] else [tokens for _, tokens in some]
            passage = text if is_own else self._reference.decode(some[0][1])
            self._add(
                "tokenizer",
                f"{passage!r} has the tokens {shown[0]} for the reference, and {shown[1]} for the candidate",
                is_own,
            )

    def _compare_chats(self, messages: Messages, asks_for_an_answer: bool, is_own: bool) -> None:
        reference, candidate = self._reference, self._candidate
        try:
            expected = reference.chat(messages, asks_for_an_answer)
        except TemplateError:  # It has none, or takes no such chat, as some take no system's turn.
            return
        try:
            actual = candidate.chat(messages, asks_for_an_answer)
        except TemplateError as error:
            cause = str(error) if candidate.template else "it has none"
            self._add(
                "chat template",
                f"The reference's writes a chat as {expected[-2 * _CHARACTERS_SHOWN :]!r}, but {cause}",
                is_own,
            )
            return
        self._compare_tokens(expected, is_own)
        texts = [
            re.sub(f"^({re.escape(side.text_of(side.start))})*", "", text)
            for side, text in ((reference, expected), (candidate, actual))
        ]
        if texts[0] == texts[1]:
            self._compare_starts(expected, reference.encode_chat(expected), candidate.encode_chat(actual), is_own)
        else:
            first = max(0, shared_start(*texts) - _CHARACTERS_SHOWN // 2)
            shown = [repr(text[first : first + 2 * _CHARACTERS_SHOWN]) for text in texts]
            self._add(
                "chat template", f"A chat has {shown[0]} for the reference, and {shown[1]} for the candidate", is_own
            )
