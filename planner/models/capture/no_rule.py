"""How an importer's table declines an op, which then goes on to the importer's fallbacks."""


class NoRuleError(Exception):
    """The planner's ops cannot express this use of an ATen or ONNX op."""


def require(condition: object) -> None:
    if not condition:
        raise NoRuleError
