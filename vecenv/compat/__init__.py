"""Drop-ins for other libraries' vector envs: gym21, gym26, baselines, sb3, tianshou, supersuit.

Import the one that you need. Each translates arguments and results for the one engine.
"""
