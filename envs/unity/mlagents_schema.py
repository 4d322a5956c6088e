"""Importing this module lets mlagents-envs run beside a current protobuf.

Its generated modules use constructors that protobuf 4 removed, but each also holds its schema as a bytes literal. We
build the classes from those, in a pool of our own, and register them under the generated modules' names.
"""

import ast
import sys
from graphlib import TopologicalSorter
from pathlib import Path
from types import ModuleType

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
from mlagents_envs import communicator_objects


def _read_schema(path: Path) -> descriptor_pb2.FileDescriptorProto:
    # The line is: serialized_pb=_b('...'), where _b encodes as Latin-1.
    literal = path.read_text(encoding="utf-8").partition("serialized_pb=_b(")[2].splitlines()[0].removesuffix(")")
    return descriptor_pb2.FileDescriptorProto.FromString(ast.literal_eval(literal).encode("latin-1"))


def _register_modules() -> None:
    generated = Path(communicator_objects.__path__[0]).glob("*_pb2.py")
    schemas = {schema.name: schema for schema in map(_read_schema, generated)}
    pool = descriptor_pool.DescriptorPool()
    for name in TopologicalSorter({name: schema.dependency for name, schema in schemas.items()}).static_order():
        file = pool.AddSerializedFile(schemas[name].SerializeToString())
        short_name = f"{Path(name).stem}_pb2"
        module = ModuleType(f"{communicator_objects.__name__}.{short_name}")
        members = vars(module)
        members["DESCRIPTOR"] = file
        for message in file.message_types_by_name.values():
            members[message.name] = message_factory.GetMessageClass(message)
            members[message.name].__module__ = module.__name__  # The stock communicator pickles its messages.
        for enum in file.enum_types_by_name.values():
            members[enum.name] = EnumTypeWrapper(enum)
            members.update({value.name: value.number for value in enum.values})
        setattr(communicator_objects, short_name, sys.modules.setdefault(module.__name__, module))


_register_modules()
