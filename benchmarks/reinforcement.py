"""Times whole Stable-Baselines3 runs on Pendulum, plain and accelerated, and prints a Markdown table.

All have the same seed and the default settings. Plain PyTorch runs on one thread and on all, and the faster counts.
It needs stable-baselines3.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from machine import describe_machine, print_row

import fulltilt as ft

TASK, EPISODES = "Pendulum-v1", 20
STEPS = {"SAC": 6_000, "PPO": 50_000}


class Run(NamedTuple):
    seconds: float
    reward: float  # of an episode afterwards, on average
    deviation: float
    steps: int  # PPO rounds them up to whole rollouts

    def describe_reward(self) -> str:
        return f"{self.reward:.0f} ± {self.deviation:.0f}"


def learn(algorithm: str, steps: int, seed: int, threads: int, is_accelerated: bool) -> Run:
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(threads)
    model = getattr(stable_baselines3, algorithm)("MlpPolicy", TASK, seed=seed, device="cpu")
    start = time.perf_counter()
    if is_accelerated:
        model.train = ft.accelerate(model.train)
    model.learn(steps)
    seconds = time.perf_counter() - start
    return Run(seconds, *evaluate_policy(model, make_vec_env(TASK, seed=seed + 1), EPISODES), model.num_timesteps)


def learn_in_fresh_process(algorithm: str, steps: int, seed: int, threads: int, is_accelerated: bool) -> Run:
    """So that loading the engine, recording and compiling all count."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(learn, algorithm, steps, seed, threads, is_accelerated).result()


def main() -> None:
    defaults = " and ".join(f"{steps:,} for {name}" for name, steps in STEPS.items())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", metavar="ALGORITHM", help=f"default: {' and '.join(STEPS)}")
    parser.add_argument("--steps", type=int, help=f"of the environment (default: {defaults})")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.algorithms) - set(STEPS):
        parser.error(f"no algorithm is called {', '.join(unknown)}")
    print(describe_machine(), end="\n\n")
    headings = "PyTorch, s", "fulltilt, s", "Speed-up", "PyTorch's reward", "fulltilt's reward"
    print_row("Algorithm", "Steps", *headings, heading=True)
    threads = torch.get_num_threads()
    for name in options.algorithms or STEPS:
        settings = name, options.steps or STEPS[name], options.seed
        theirs = min(learn_in_fresh_process(*settings, count, False) for count in {1, threads})
        ours = learn_in_fresh_process(*settings, threads, True)
        times = f"{theirs.seconds:.1f}", f"{ours.seconds:.1f}", f"{theirs.seconds / ours.seconds:.2f}x"
        print_row(name, f"{ours.steps:,}", *times, theirs.describe_reward(), ours.describe_reward())


if __name__ == "__main__":
    main()
