from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Encoding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ENCODING_UNSPECIFIED: _ClassVar[Encoding]
    ENCODING_RGB: _ClassVar[Encoding]
    ENCODING_PREPARED: _ClassVar[Encoding]

class Saliency(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SALIENCY_UNSPECIFIED: _ClassVar[Saliency]
    SALIENCY_ATTENTION: _ClassVar[Saliency]
ENCODING_UNSPECIFIED: Encoding
ENCODING_RGB: Encoding
ENCODING_PREPARED: Encoding
SALIENCY_UNSPECIFIED: Saliency
SALIENCY_ATTENTION: Saliency

class DescribeRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("model", "model_version", "actions", "spec_json")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    SPEC_JSON_FIELD_NUMBER: _ClassVar[int]
    model: str
    model_version: str
    actions: _containers.RepeatedScalarFieldContainer[str]
    spec_json: str
    def __init__(self, model: _Optional[str] = ..., model_version: _Optional[str] = ..., actions: _Optional[_Iterable[str]] = ..., spec_json: _Optional[str] = ...) -> None: ...

class PlayRequest(_message.Message):
    __slots__ = ("model", "model_version", "steps")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    model: str
    model_version: str
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    def __init__(self, model: _Optional[str] = ..., model_version: _Optional[str] = ..., steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("episode", "start", "frame", "saliency", "reward")
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    FRAME_FIELD_NUMBER: _ClassVar[int]
    SALIENCY_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    episode: int
    start: bool
    frame: Frame
    saliency: Saliency
    reward: float
    def __init__(self, episode: _Optional[int] = ..., start: _Optional[bool] = ..., frame: _Optional[_Union[Frame, _Mapping]] = ..., saliency: _Optional[_Union[Saliency, str]] = ..., reward: _Optional[float] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("encoding", "height", "width", "data")
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    encoding: Encoding
    height: int
    width: int
    data: bytes
    def __init__(self, encoding: _Optional[_Union[Encoding, str]] = ..., height: _Optional[int] = ..., width: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class PlayResponse(_message.Message):
    __slots__ = ("decisions",)
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    decisions: _containers.RepeatedCompositeFieldContainer[Decision]
    def __init__(self, decisions: _Optional[_Iterable[_Union[Decision, _Mapping]]] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("action", "values", "saliency")
    ACTION_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    SALIENCY_FIELD_NUMBER: _ClassVar[int]
    action: int
    values: _containers.RepeatedScalarFieldContainer[float]
    saliency: Map
    def __init__(self, action: _Optional[int] = ..., values: _Optional[_Iterable[float]] = ..., saliency: _Optional[_Union[Map, _Mapping]] = ...) -> None: ...

class Map(_message.Message):
    __slots__ = ("height", "width", "pixels", "floats")
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    height: int
    width: int
    pixels: bytes
    floats: bytes
    def __init__(self, height: _Optional[int] = ..., width: _Optional[int] = ..., pixels: _Optional[bytes] = ..., floats: _Optional[bytes] = ...) -> None: ...
