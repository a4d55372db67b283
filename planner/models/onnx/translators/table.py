"""The table of translators, and what they share."""

from collections.abc import Callable, Sequence

from planner.models.capture import Value
from planner.models.onnx.call import Call, Operand

Translator = Callable[[Call], Value | Sequence[Operand]]
TRANSLATORS: dict[str, Translator] = {}


def translates(*op_types: str) -> Callable[[Translator], Translator]:
    def enter(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(op_types, translator))
        return translator

    return enter
