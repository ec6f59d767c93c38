import dataclasses
import json
from pathlib import Path

import imageio_ffmpeg
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from host_envs import HostCounter
from PIL import Image, ImageSequence
from probes import Counter, tiny

import jaxppo
from jaxppo._tools.plots.video import _as_picture
from jaxppo.cli import main
from jaxppo.task import Weights

# imageio's reader forks, and replaces itself with ffmpeg at once.
pytestmark = pytest.mark.filterwarnings("ignore:os.fork")


def untrained(env):
    with tiny(env=env).build() as task:
        variables = task.new_variables(jax.random.key(0))
        return task.hooks.make_agent(Weights(variables.params, variables.stats, None))


def frames_of(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    facts = next(reader)
    shape = *facts["size"][::-1], 3
    return np.array([np.frombuffer(frame, np.uint8).reshape(shape) for frame in reader]), facts


@dataclasses.dataclass(frozen=True)
class Drawn(Counter):
    def render(self, state):
        return jnp.full((5, 7, 3), state[0] * 100)


def test_eval_records_a_built_in_env_in_gymnasiums_env_of_that_name(capsys):
    jaxppo.train(tiny(run_dir="run"))
    assert main(["eval", "run", "--video", "--video-episodes", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    frames, facts = frames_of("run/video.mp4")
    assert len(frames) == sum(report["video_returns"])  # CartPole pays 1 for each step.
    assert (facts["size"], facts["fps"]) == ((600, 400), 50)
    assert np.abs(frames[0].astype(int) - frames[7]).max() > 100
    twin = jaxppo.evaluate(jaxppo.load("run"), "gymnasium:CartPole-v1", 2)
    assert twin.returns.tolist() == report["video_returns"]
    agent, brief = jaxppo.load("run"), {"max_steps": 3}
    assert jaxppo.record_video(agent, "CartPole-v1", "a.gif", env_kwargs=brief).lengths == [3]


def test_a_jax_env_draws_itself_in_either_format():
    agent = untrained(Counter())
    assert jaxppo.record_video(agent, Drawn(), "new/a.mp4", 2).lengths.tolist() == [3, 3]
    frames, _ = frames_of("new/a.mp4")
    np.testing.assert_allclose(frames[:, 9, 9, 0], [0, 100, 200] * 2, atol=3)
    assert not jaxppo.record_video(agent, Drawn(), "-b c.GIF", max_steps=2).finished.any()
    with Image.open("-b c.GIF") as gif:
        assert [f.convert("L").getpixel((9, 9)) for f in ImageSequence.Iterator(gif)] == [0, 100]


def test_a_failure_leaves_an_older_video_alone():
    class Changing(HostCounter):
        render_mode = "rgb_array"

        def render(self):
            return np.zeros((4, 4 + int(self.count[0]), 3))

    agent = untrained(Counter())
    Path("a.mp4").write_text("older")
    for env, path, message in [
        (Changing, "a.mp4", r"shape \(4, 5, 3\)"),
        (HostCounter, "a.mp4", "draws no pictures"),
        (Counter(), "a.mp4", "draws no pictures"),
        ("CartPole-v1", "a.mp4", "observation_space"),
        (Drawn(), "a.avi", r"\.mp4 or \.gif"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxppo.record_video(agent, env, path)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"a.mp4": "older"}


def test_image_observations_stand_in_for_a_renderer():
    class Screen(HostCounter):
        observation_space = spaces.Box(0, 255, (4, 12, 12), np.uint8)

        def reset(self, **options):
            super().reset(**options)
            return self.screen(), {}

        def step(self, action):
            _, *rest = super().step(action)
            return self.screen(), *rest

        def screen(self):
            stack = np.full((4, 12, 12), 255, np.uint8)
            stack[-1] = 100 * self.count[0] % 256
            return stack

    jaxppo.record_video(untrained(Screen), Screen, "a.mp4")
    np.testing.assert_allclose(frames_of("a.mp4")[0][:, 9, 9, 1], [0, 100, 200], atol=3)
    planes = np.zeros((10, 10, 4), np.float32)
    planes[0, np.arange(4), np.arange(4)] = 1
    picture = _as_picture(spaces.Box(0, 1, planes.shape), planes)
    assert len(np.unique(picture.reshape(-1, 3), axis=0)) == 5
