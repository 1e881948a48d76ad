import pytest
from msgspec import inspect

from node.protocol.envelope import Key
from node.protocol.pool import Heartbeat, Invite, Lease, Receipt, Refusal, Submission
from node.protocol.run import Head


def fullest(shape):
    """The value of this type that takes the most bytes. A type with no limit is an error."""
    match shape:
        case inspect.StructType():
            return shape.cls(**{field.name: fullest(field.type) for field in shape.fields})
        case inspect.UnionType():
            return fullest(next(each for each in shape.types if each != inspect.NoneType()))
        case inspect.VarTupleType():
            return (fullest(shape.item_type),) * shape.max_length
        case inspect.DictType():
            key = fullest(shape.key_type)[:-1]
            return {
                key + chr(0x10000 + n): fullest(shape.value_type) for n in range(shape.max_length)
            }
        case inspect.LiteralType():
            return max(shape.values, key=len)
        case inspect.EnumType():
            return max(shape.cls, key=len)
        case inspect.StrType(pattern=None):
            return "\U00010000" * shape.max_length
        case inspect.StrType():
            return "f" * (40 if "{40}" in shape.pattern else 64)
        case inspect.IntType():
            return shape.le or shape.lt - 1
        case inspect.FloatType():
            return 0.1
        case inspect.BoolType():
            return True
    raise TypeError(shape)


@pytest.mark.parametrize("kind", [Head, Heartbeat, Invite, Lease, Submission, Receipt, Refusal])
def test_the_fullest_record_is_within_its_limit(kind):
    assert len(Key().sign(fullest(inspect.type_info(kind))).raw) <= kind.LIMIT
