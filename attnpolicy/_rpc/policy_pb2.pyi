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
    ENCODING_BGR: _ClassVar[Encoding]
    ENCODING_RGBA: _ClassVar[Encoding]
    ENCODING_BGRA: _ClassVar[Encoding]
    ENCODING_GREY: _ClassVar[Encoding]
    ENCODING_JPEG: _ClassVar[Encoding]
    ENCODING_PNG: _ClassVar[Encoding]

class Saliency(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SALIENCY_UNSPECIFIED: _ClassVar[Saliency]
    SALIENCY_ATTENTION: _ClassVar[Saliency]
    SALIENCY_PERTURBATION: _ClassVar[Saliency]
    SALIENCY_SARFA: _ClassVar[Saliency]

class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTCOME_UNSPECIFIED: _ClassVar[Outcome]
    OUTCOME_FRESH: _ClassVar[Outcome]
    OUTCOME_LATE: _ClassVar[Outcome]
    OUTCOME_DROPPED: _ClassVar[Outcome]
ENCODING_UNSPECIFIED: Encoding
ENCODING_RGB: Encoding
ENCODING_PREPARED: Encoding
ENCODING_BGR: Encoding
ENCODING_RGBA: Encoding
ENCODING_BGRA: Encoding
ENCODING_GREY: Encoding
ENCODING_JPEG: Encoding
ENCODING_PNG: Encoding
SALIENCY_UNSPECIFIED: Saliency
SALIENCY_ATTENTION: Saliency
SALIENCY_PERTURBATION: Saliency
SALIENCY_SARFA: Saliency
OUTCOME_UNSPECIFIED: Outcome
OUTCOME_FRESH: Outcome
OUTCOME_LATE: Outcome
OUTCOME_DROPPED: Outcome

class DescribeRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("model", "model_version", "actions", "spec_json", "provider")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    SPEC_JSON_FIELD_NUMBER: _ClassVar[int]
    PROVIDER_FIELD_NUMBER: _ClassVar[int]
    model: str
    model_version: str
    actions: _containers.RepeatedScalarFieldContainer[str]
    spec_json: str
    provider: str
    def __init__(self, model: _Optional[str] = ..., model_version: _Optional[str] = ..., actions: _Optional[_Iterable[str]] = ..., spec_json: _Optional[str] = ..., provider: _Optional[str] = ...) -> None: ...

class PlayRequest(_message.Message):
    __slots__ = ("model", "model_version", "steps", "real_time", "deadline_ms", "finished")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    REAL_TIME_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_MS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    model: str
    model_version: str
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    real_time: bool
    deadline_ms: float
    finished: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, model: _Optional[str] = ..., model_version: _Optional[str] = ..., steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., real_time: _Optional[bool] = ..., deadline_ms: _Optional[float] = ..., finished: _Optional[_Iterable[int]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("episode", "start", "frame", "saliency", "reward", "frame_id", "model_version", "only_newest", "state", "map_side", "overlay")
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    FRAME_FIELD_NUMBER: _ClassVar[int]
    SALIENCY_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    FRAME_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    ONLY_NEWEST_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    MAP_SIDE_FIELD_NUMBER: _ClassVar[int]
    OVERLAY_FIELD_NUMBER: _ClassVar[int]
    episode: int
    start: bool
    frame: Frame
    saliency: Saliency
    reward: float
    frame_id: int
    model_version: str
    only_newest: bool
    state: bytes
    map_side: int
    overlay: Encoding
    def __init__(self, episode: _Optional[int] = ..., start: _Optional[bool] = ..., frame: _Optional[_Union[Frame, _Mapping]] = ..., saliency: _Optional[_Union[Saliency, str]] = ..., reward: _Optional[float] = ..., frame_id: _Optional[int] = ..., model_version: _Optional[str] = ..., only_newest: _Optional[bool] = ..., state: _Optional[bytes] = ..., map_side: _Optional[int] = ..., overlay: _Optional[_Union[Encoding, str]] = ...) -> None: ...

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
    __slots__ = ("decisions", "server_ms")
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    SERVER_MS_FIELD_NUMBER: _ClassVar[int]
    decisions: _containers.RepeatedCompositeFieldContainer[Decision]
    server_ms: float
    def __init__(self, decisions: _Optional[_Iterable[_Union[Decision, _Mapping]]] = ..., server_ms: _Optional[float] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("action", "values", "saliency", "outcome", "episode", "frame_id", "model_version", "state")
    ACTION_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    SALIENCY_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    FRAME_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    action: int
    values: _containers.RepeatedScalarFieldContainer[float]
    saliency: Map
    outcome: Outcome
    episode: int
    frame_id: int
    model_version: str
    state: bytes
    def __init__(self, action: _Optional[int] = ..., values: _Optional[_Iterable[float]] = ..., saliency: _Optional[_Union[Map, _Mapping]] = ..., outcome: _Optional[_Union[Outcome, str]] = ..., episode: _Optional[int] = ..., frame_id: _Optional[int] = ..., model_version: _Optional[str] = ..., state: _Optional[bytes] = ...) -> None: ...

class Map(_message.Message):
    __slots__ = ("height", "width", "pixels", "floats", "image")
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    height: int
    width: int
    pixels: bytes
    floats: bytes
    image: bytes
    def __init__(self, height: _Optional[int] = ..., width: _Optional[int] = ..., pixels: _Optional[bytes] = ..., floats: _Optional[bytes] = ..., image: _Optional[bytes] = ...) -> None: ...
