"""Atomic saving and restricted loading, in SB3's own file formats.

Every loader has two keyword arguments. `allow_code=True` lets the file run any code. Without it, `allowed_modules`
names packages that may be imported, and whose own classes and functions are all allowed.
"""

import base64
import io
import json
import pickle
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, Self
from zipfile import BadZipFile, ZipFile

import cloudpickle
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_device

from sb3_ext.common.errors import CorruptFileError, UnsafeFileError
from sb3_ext.common.files import atomic_write
from sb3_ext.common.format_version import check_format_version
from sb3_ext.common.unpickler import (
    ALLOW_CODE_HINT,
    RestrictedUnpickler,
    TrustedUnpickler,
    describe_pickle_errors,
    unpickle,
)

type PathOrFile = str | Path | io.BufferedIOBase

_SCHEDULE_FIELD = re.compile(r".*(learning_rate|schedule)|clip_range(_vf)?|delta_std|saturation_penalty")
_TENSOR_MEMBER = re.compile(r"[^/]+/(data\.pkl|data/\d+|byteorder|version)")


class _UnloadedField:
    """Takes the place of a field that only training needs, and that contains code."""

    def __init__(self, message: str) -> None:
        self.message = message
        self.is_loading = True


class _UnloadedSchedule(_UnloadedField):
    def __call__(self, progress_remaining: float) -> float:
        if self.is_loading:
            return 0.0  # for the optimizer's constructor; its saved state replaces the value
        raise UnsafeFileError(self.message)


class _UnloadedKwargs(_UnloadedField, dict[str, object]):
    pass


def _require_loaded_fields(model: BaseAlgorithm) -> None:
    for value in vars(model).values():
        if isinstance(value, _UnloadedField):
            raise UnsafeFileError(value.message)


def require_finite_weights(model: BaseAlgorithm | BasePolicy) -> None:
    """Raise `FloatingPointError` if a parameter of the networks is NaN or infinite."""
    policy = model if isinstance(model, BasePolicy) else model.policy
    for name, parameter in policy.named_parameters():
        if not th.isfinite(parameter).all():
            step = "" if isinstance(model, BasePolicy) else f" at step {model.num_timesteps}"
            raise FloatingPointError(f"the weights are NaN or infinite{step} ({name}): try a lower learning_rate")


@contextmanager
def _open_for_writing(path: PathOrFile, default_suffix: str) -> Iterator[Any]:
    """Like SB3's `open_path`, add the suffix if there is none and create the directory; but write atomically."""
    if not isinstance(path, str | Path):
        yield path
        return
    path = Path(path)
    if not path.suffix:
        path = Path(f"{path}{default_suffix}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        yield file


@contextmanager
def _open_for_reading(path: PathOrFile, default_suffix: str) -> Iterator[Any]:
    if not isinstance(path, str | Path):
        yield path
        return
    with open_path(path, "r", suffix=default_suffix.removeprefix(".")) as file:
        yield file


def _get_file_name(file: IO[bytes]) -> str:
    return str(getattr(file, "name", "the file"))


@contextmanager
def _open_archive(file: IO[bytes]) -> Iterator[ZipFile]:
    try:
        with ZipFile(file) as archive:
            yield archive
    except (BadZipFile, zlib.error, EOFError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise CorruptFileError(_get_file_name(file), error) from error


def _read_python_version(archive: ZipFile) -> str:
    has_system_info = "system_info.txt" in archive.namelist()
    system_info = archive.read("system_info.txt").decode() if has_system_info else ""
    match = re.search(r"Python: (\d+\.\d+)", system_info)
    return match[1] if match else "of an unknown version"


def verify_archive(path: str | Path) -> None:
    """Raise `CorruptFileError` unless `path` is a model file whose members all have valid checksums."""
    with open(path, "rb") as file:
        try:
            with ZipFile(file) as archive:
                invalid_member = archive.testzip() if "data" in archive.namelist() else "data"
        except (BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
            raise CorruptFileError(path, error) from error
    if invalid_member:
        raise CorruptFileError(path, f"its member {invalid_member} is invalid or missing")


def read_member(path: str | Path, name: str, *, allow_code: bool = False, allowed_modules: Collection[str] = ()) -> Any:
    """Read a member that `save_model` added to a model file, or return None if there is none.

    :param path: The model file.
    :param name: The member's name: JSON if it ends in ".json", otherwise a pickle.
    """
    with open(path, "rb") as file, _open_archive(file) as archive:
        if name not in archive.namelist():
            return None
        with archive.open(name) as member:
            if name.endswith(".json"):
                return json.load(member)
            return unpickle(member, f"{name} in {path}", allow_code, allowed_modules, _read_python_version(archive))


def save_model(model: BaseAlgorithm, path: PathOrFile, members: Mapping[str, object] | None = None) -> None:
    """Save a model of any algorithm atomically. Weights that are not finite are never saved.

    :param model: The model.
    :param path: The destination; ".zip" is added if it has no suffix.
    :param members: More members for the archive, as JSON if the name ends in ".json" and otherwise pickled. SB3's
        own `load` ignores them.
    """
    _require_loaded_fields(model)
    require_finite_weights(model)
    with _open_for_writing(path, ".zip") as file:
        model.save(file)
        if not members:
            return
        with ZipFile(file, "a") as archive:
            for name, value in members.items():
                with archive.open(name, "w", force_zip64=True) as member:
                    if name.endswith(".json"):
                        member.write(json.dumps(value).encode())
                    else:
                        cloudpickle.dump(value, member, protocol=5)


def load_model[Model: BaseAlgorithm](
    algorithm_class: type[Model],
    path: PathOrFile,
    env: GymEnv | None = None,
    *,
    allow_code: bool = False,
    allowed_modules: Collection[str] = (),
    **kwargs: Any,
) -> Model:
    """Load a model of any algorithm, such as SB3's `PPO`, without running code from the file.

    :param algorithm_class: The model's class.
    :param path: The model file.
    :param env: The env to train on, if any.
    :param allow_code: Whether the file may run any code.
    :param allowed_modules: Packages that may be imported, and whose own classes and functions are all allowed.
    :param kwargs: The other arguments of SB3's `load`.
    """
    if issubclass(algorithm_class, SafeFilesMixin):
        return algorithm_class.load(path, env, allow_code=allow_code, allowed_modules=allowed_modules, **kwargs)
    reader = _ModelReader(allow_code, allowed_modules, kwargs.pop("custom_objects", None) or {}, kwargs)
    data, members = reader.read(path)
    with _prepare_sb3_load(data, members) as file:
        return algorithm_class.load(file, env, custom_objects=data, **kwargs)


@dataclass
class _ModelReader:
    """Reads a model file.

    :param custom_objects: Replacements for stored fields, which are then not unpickled.
    :param overrides: The keyword arguments of `load`, which SB3 applies after the stored fields.
    :param defers_buffer_kwargs: Whether the model's `learn` checks for unloaded fields. If so, code in
        `replay_buffer_kwargs` (a schedule for `beta`) does not prevent loading.
    """

    allow_code: bool
    allowed_modules: Collection[str]
    custom_objects: Mapping[str, object]
    overrides: Mapping[str, object]
    defers_buffer_kwargs: bool = False

    def read(self, path: PathOrFile) -> tuple[dict[str, Any], dict[str, bytes]]:
        """Return the model's fields, and the other members that SB3 reads."""
        with _open_for_reading(path, ".zip") as file, _open_archive(file) as archive:
            file_name = _get_file_name(file)
            if "data" not in archive.namelist():
                raise CorruptFileError(file_name, "it has no member named data, so it is not an SB3 model")
            data = json.loads(archive.read("data").decode())
            members = {name: archive.read(name) for name in archive.namelist() if name.endswith((".pth", ".txt"))}
            python_version = _read_python_version(archive)
        check_format_version(data.get("format_version", 1), file_name)
        for name, entry in data.items():
            if name in self.custom_objects:
                data[name] = self.custom_objects[name]
            elif isinstance(entry, dict) and ":serialized:" in entry:
                content = base64.b64decode(entry[":serialized:"])
                data[name] = self._unpickle_field(name, content, file_name, python_version)
        # SB3 passes a string to `gym.make`, which imports the module named before a colon.
        if data.get("env") is not None and "env" not in self.custom_objects and not self.allow_code:
            raise UnsafeFileError(f"field 'env' of {file_name} names an env to create. {ALLOW_CODE_HINT}")
        return data, members

    def _unpickle_field(self, name: str, content: bytes, file_name: str, python_version: str) -> object:
        source = f"field {name!r} of {file_name}"
        try:
            return unpickle(io.BytesIO(content), source, self.allow_code, self.allowed_modules, python_version)
        except UnsafeFileError as error:
            if name in self.overrides:
                return self.overrides[name]
            message = f"{error}. To replace the field, pass custom_objects={{{name!r}: ...}} to load()"
            if _SCHEDULE_FIELD.fullmatch(name):
                return _UnloadedSchedule(f"this model can only predict: {message}")
            if name == "replay_buffer_kwargs" and self.defers_buffer_kwargs:
                return _UnloadedKwargs(f"this model can only predict: {message}")
            raise UnsafeFileError(message) from None


@contextmanager
def _prepare_sb3_load(data: Mapping[str, object], members: Mapping[str, bytes]) -> Iterator[io.BytesIO]:
    """Yield a model file with no pickled field, for SB3's `load`, which must get `data` as `custom_objects`.

    SB3 reads the weights with `weights_only=True`.
    """
    yield _write_archive({**members, "data": json.dumps(dict.fromkeys(data)).encode()})
    for value in data.values():
        if isinstance(value, _UnloadedField):
            value.is_loading = False


def _write_archive(members: Mapping[str, bytes]) -> io.BytesIO:
    file = io.BytesIO()
    with ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    file.seek(0)
    return file


def save_pickle(value: object, path: PathOrFile) -> None:
    """Pickle `value`, such as a replay buffer, atomically. ".pkl" is added to a `path` that has no suffix."""
    with _open_for_writing(path, ".pkl") as file:
        pickle.dump(value, file, protocol=5)


def load_pickle(path: PathOrFile, *, allow_code: bool = False, allowed_modules: Collection[str] = ()) -> Any:
    """Load a pickle, such as a replay buffer or a `VecNormalize`, without running code from the file."""
    with _open_for_reading(path, ".pkl") as file:
        return unpickle(file, _get_file_name(file), allow_code, allowed_modules)


def attach_replay_buffer(model: OffPolicyAlgorithm, buffer: object, truncate_last_traj: bool = True) -> None:
    """Give `model` an unpickled replay buffer. SB3 does this only together with an unrestricted unpickler.

    :param model: The model.
    :param buffer: The replay buffer.
    :param truncate_last_traj: Whether a HER buffer ends the episodes that were in progress when it was saved.
    """
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(f"expected a replay buffer, but the file contains a {type(buffer).__name__}")
    if hasattr(buffer, "set_env"):  # SB3's HER buffer and ours have no common base class
        if model.env is None:
            raise ValueError("a HER replay buffer needs an env: pass env to load(), or call set_env() first")
        buffer.set_env(model.env)
        if truncate_last_traj:
            buffer.truncate_last_trajectory()  # type: ignore[attr-defined]
    buffer.device = model.device
    model.replay_buffer = buffer


class SafeFilesMixin(OffPolicyAlgorithm):
    """Makes an algorithm save atomically, and load without running code from the file."""

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model. If that fails, or the weights are not finite, an existing file is unchanged.

        :param path: The destination; ".zip" is added if it has no suffix.
        :param exclude: Attributes to leave out, in addition to the default ones.
        :param include: Attributes to save although they are left out by default.
        """
        _require_loaded_fields(self)
        require_finite_weights(self)
        with _open_for_writing(path, ".zip") as file:
            super().save(file, exclude, include)

    @classmethod
    def load(
        cls,
        path: PathOrFile,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        allow_code: bool = False,
        allowed_modules: Collection[str] = (),
        **kwargs: Any,
    ) -> Self:
        """Load a model without running code from the file.

        :param path: The model file.
        :param env: The env to train on. Prediction needs none.
        :param device: The device of the networks.
        :param custom_objects: Replacements for stored fields, which are then not read.
        :param print_system_info: Whether to print the library versions that saved the model.
        :param force_reset: Whether the next `learn` starts new episodes.
        :param allow_code: Whether the file may run any code. Lambdas and classes pickled by value need it.
        :param allowed_modules: Packages that may be imported, and whose own classes and functions are all allowed.
        :param kwargs: Attributes to change, such as `learning_rate`.
        """
        reader = _ModelReader(allow_code, allowed_modules, custom_objects or {}, kwargs, defers_buffer_kwargs=True)
        data, members = reader.read(path)
        data = cls._migrate_data(data)
        with _prepare_sb3_load(data, members) as file:
            return super().load(file, env, device, data, print_system_info, force_reset, **kwargs)

    @classmethod
    def _migrate_data(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Return the stored fields in the current format. The keyword arguments of `load` are applied afterwards."""
        return data

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Save the replay buffer. If that fails, an existing file is unchanged.

        :param path: The destination; ".pkl" is added if it has no suffix.
        """
        with _open_for_writing(path, ".pkl") as file:
            super().save_replay_buffer(file)

    def load_replay_buffer(
        self,
        path: PathOrFile,
        truncate_last_traj: bool = True,
        *,
        allow_code: bool = False,
        allowed_modules: Collection[str] = (),
    ) -> None:
        """Load a replay buffer without running code from the file.

        :param path: The file that `save_replay_buffer` wrote.
        :param truncate_last_traj: Whether a HER buffer ends the episodes that were in progress when it was saved.
        :param allow_code: Whether the file may run any code.
        :param allowed_modules: Packages that may be imported, and whose own classes and functions are all allowed.
        """
        buffer = load_pickle(path, allow_code=allow_code, allowed_modules=allowed_modules)
        attach_replay_buffer(self, buffer, truncate_last_traj)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        _require_loaded_fields(self)
        return super()._setup_learn(*args, **kwargs)


class SafePolicyMixin(BasePolicy):
    """Makes a policy save atomically, and load without running code from the file."""

    def save(self, path: PathOrFile) -> None:
        """Save the policy alone. If that fails, or the weights are not finite, an existing file is unchanged.

        :param path: The destination.
        """
        require_finite_weights(self)
        with _open_for_writing(path, "") as file:
            super().save(file)

    @classmethod
    def load(
        cls,
        path: PathOrFile,
        device: th.device | str = "auto",
        *,
        allow_code: bool = False,
        allowed_modules: Collection[str] = (),
    ) -> Self:
        """Load a policy without running code from the file.

        :param path: The file that `save` wrote.
        :param device: The device of the networks.
        :param allow_code: Whether the file may run any code.
        :param allowed_modules: Packages that may be imported, and whose own classes and functions are all allowed.
        """
        return load_policy(cls, path, device, allow_code=allow_code, allowed_modules=allowed_modules)


def load_policy[Policy: BasePolicy](
    policy_class: type[Policy],
    path: PathOrFile,
    device: th.device | str = "auto",
    *,
    allow_code: bool = False,
    allowed_modules: Collection[str] = (),
) -> Policy:
    """Load a file that `policy.save` wrote, for any policy class, without running code from the file."""
    unpickler_class = TrustedUnpickler if allow_code else RestrictedUnpickler
    unpickler_kwargs = {} if allow_code else {"allowed_modules": allowed_modules}
    pickle_module = SimpleNamespace(__name__=__name__, Unpickler=unpickler_class)
    with _open_for_reading(path, "") as file:
        content = _copy_tensor_archive(file)
        with describe_pickle_errors(_get_file_name(file)):
            saved = th.load(content, "cpu", pickle_module, weights_only=False, **unpickler_kwargs)  # type: ignore[arg-type]
        if not (isinstance(saved, dict) and {"data", "state_dict"} <= saved.keys()):
            raise CorruptFileError(_get_file_name(file), "it lacks the keys data and state_dict of a saved policy")
    policy = policy_class(**saved["data"])
    policy.load_state_dict(saved["state_dict"])
    return policy.to(get_device(device))


def _copy_tensor_archive(file: IO[bytes]) -> io.BytesIO:
    """Copy only the members that `th.save` writes: with others, `th.load` would run the archive as TorchScript."""
    with _open_archive(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if _TENSOR_MEMBER.fullmatch(name)}
    if not any(name.endswith("/data.pkl") for name in members):
        raise CorruptFileError(_get_file_name(file), "it has no member named data.pkl, so it is not a saved policy")
    return _write_archive(members)
