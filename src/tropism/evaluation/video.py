"""Records an episode as a video."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium

from tropism.envs.factory import open_envs, takes_arguments
from tropism.envs.host import Env, EnvList
from tropism.utils.errors import TropismError
from tropism.utils.files import reporting_write_errors
from tropism.utils.optional import require_extra

_CANNOT_RENDER = (
    "A video needs a single Gymnasium environment that draws itself with render_mode='rgb_array'. "
    "For a built-in compiled one, name Gymnasium's own, such as CartPole-v1."
)


class _FrameRecorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, add_frame: Callable[[Any], None]) -> None:
        super().__init__(env)
        self._add_frame = add_frame

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._record_frame(self.env.reset(seed=seed))

    def step(self, action: Any) -> Any:
        return self._record_frame(self.env.step(action))

    def _record_frame(self, result: Any) -> Any:
        if (frame := self.env.render()) is None:
            raise TropismError(_CANNOT_RENDER)
        self._add_frame(frame)
        return result


def record_video(
    run_episode: Callable[[EnvList], object], env: Any, kwargs: Mapping[str, Any] | None, path: Path
) -> None:
    """Write the frames that the environment renders during `run_episode` to a video file."""
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise TropismError(f"The name of the video {path} must end in .mp4 or .gif.")
    require_extra("video", "A video", "imageio")
    import imageio.v2 as imageio

    if isinstance(env, str) and env.startswith("tropism/"):
        raise TropismError(_CANNOT_RENDER)
    if takes_arguments(env):
        kwargs = {**(kwargs or {}), "render_mode": "rgb_array"}
    with contextlib.ExitStack() as stack:
        try:
            opened = stack.enter_context(open_envs(env, None, 1, kwargs))
        except TropismError as error:
            raise (TropismError(_CANNOT_RENDER) if "render_mode" in str(error) else error) from None
        if not isinstance(opened, EnvList) or opened.envs[0].render_mode != "rgb_array":
            raise TropismError(_CANNOT_RENDER)
        rate = opened.envs[0].metadata.get("render_fps", 10)
        options: dict[str, Any] = {"fps": rate, "macro_block_size": 2}
        if path.suffix.lower() == ".gif":
            options = {"duration": 1000 / rate, "loop": 0}
        with reporting_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            writer = imageio.get_writer(path.absolute(), mode="I", **options)
        with writer:
            run_episode(EnvList([_FrameRecorder(opened.envs[0], writer.append_data)]))
