"""An `async def` env whose text task lives behind an HTTP server with uneven delays.

The server, which this script starts on loopback, thinks of a number and says whether a guess is
too high or too low. Each env keeps its connection open, and all of them wait together.

It all runs inside `async def main()`, as a trainer would, with `async for` over the episodes. It
ends with group sampling: one half-played game is copied into eight envs, and a model that lives on
the trainer's own event loop plays each copy to its end.
"""

import asyncio
import functools
import random
import string
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gymnasium
from gymnasium import spaces

import vecenv

NUM_ENVS, NUM_TASKS, GROUP_SIZE, LARGEST = 32, 64, 8, 100


class Judge(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    # A draw from the global generator in this process would be taken for an env's, and refused.
    delays = random.Random()

    def do_GET(self):
        task, guess = map(int, self.path.strip("/").split("/"))
        secret = random.Random(task).randint(1, LARGEST)
        time.sleep(self.delays.choice([0.01, 0.01, 0.01, 0.1]))
        verdict = b"higher\n" if guess < secret else b"lower\n" if guess > secret else b"right\n"
        self.send_response(200)
        self.send_header("Content-Length", str(len(verdict)))
        self.end_headers()
        self.wfile.write(verdict)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = NUM_ENVS


class Guessing(gymnasium.Env):
    observation_space = spaces.Text(20, charset=string.ascii_lowercase + string.digits + " ")
    action_space = spaces.Text(3, charset=string.digits)

    def __init__(self, address):
        self._address, self._connection = address, None

    async def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._connection = self._connection or await asyncio.open_connection(*self._address)
        # An episode begins with a reset, so a loaded game needs a way to ask for its position back.
        if not (options and options.get("go_on")):
            self._task, self._low, self._high = self.np_random.integers(10**6), 1, LARGEST
        return self._hint(), {}

    def state_dict(self):
        """Without this, `save_state` would refuse the env for its open connection."""
        return self._task, self._low, self._high, self.np_random

    def load_state_dict(self, state):
        self._task, self._low, self._high, self.np_random = state

    async def step(self, action):
        reader, writer = self._connection
        writer.write(f"GET /{self._task}/{action} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        await reader.readuntil(b"\r\n\r\n")
        verdict = (await reader.readline()).decode().strip()
        if verdict == "higher":
            self._low = int(action) + 1
        elif verdict == "lower":
            self._high = int(action) - 1
        is_right = verdict == "right"
        return self._hint(), float(is_right), is_right, False, {"success": is_right}

    def _hint(self):
        return f"from {self._low} to {self._high}"

    async def close(self):
        if self._connection:
            self._connection[1].close()
            await self._connection[1].wait_closed()


def bisect(hints):
    return [str((int(hint.split()[1]) + int(hint.split()[3])) // 2) for hint in hints]


class Model:
    """Stands in for a language model that samples. Like an HTTP session, it is bound to a loop."""

    def __init__(self):
        self._requests = asyncio.Queue()

    async def serve(self):
        while True:
            hint, answer = await self._requests.get()
            await asyncio.sleep(0.001)
            answer.set_result(str(random.randint(int(hint.split()[1]), int(hint.split()[3]))))

    async def ask(self, hint):
        answer = asyncio.get_running_loop().create_future()
        self._requests.put_nowait((hint, answer))
        return await answer

    async def sample(self, hints):
        """The policy. It gets a hint from each env that is still playing."""
        guesses = await asyncio.gather(*map(self.ask, hints))
        return guesses, {"tokens": [list(guess.encode()) for guess in guesses]}


async def solve_tasks(name, envs):
    start, solved, guesses = time.monotonic(), 0, 0
    tasks = range(NUM_TASKS)
    async for episode in vecenv.iter_episodes(envs, bisect, episode_seeds=tasks, infos=True):
        solved += episode.infos[-1]["success"]
        guesses += len(episode)
    seconds = time.monotonic() - start
    print(f"{name}: {solved} tasks solved with {guesses} guesses in {seconds:.1f} s")


def deal_half_played_game(envs, task):
    first = envs.select([0])
    hints, _ = first.reset(seed=task)
    first.step(bisect(hints))
    vecenv.load_state(envs.select(range(GROUP_SIZE)), vecenv.save_state(first))


async def sample_group(envs, model, task):
    await asyncio.to_thread(deal_half_played_game, envs, task)  # `reset` and `step` block.
    episodes = vecenv.iter_episodes(
        envs, model.sample, episode_seeds=range(GROUP_SIZE), options={"go_on": True}, extras=True
    )
    group = [episode async for episode in episodes]
    openings = {episode.observations[0] for episode in group}
    answers = {episode.actions[-1] for episode in group}
    print(f"group {task}: {openings} led to {answers} in {list(map(len, group))} guesses")


async def main():
    with Server(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env_fns = [functools.partial(Guessing, server.server_address)] * NUM_ENVS
        # The envs wait on a worker's thread, so that this loop goes on meanwhile.
        with vecenv.ThreadVectorEnv(env_fns, num_workers=1) as envs:
            await solve_tasks("in lock-step", envs)
        with vecenv.AsyncPool(env_fns, 8, backend="thread") as envs:
            await solve_tasks("with no barrier", envs)

        model = Model()
        serving = asyncio.create_task(model.serve())
        with vecenv.ThreadVectorEnv(env_fns[:GROUP_SIZE], num_workers=1) as envs:
            for task in range(3):
                await sample_group(envs, model, task)
        serving.cancel()
        server.shutdown()


if __name__ == "__main__":
    asyncio.run(main())
