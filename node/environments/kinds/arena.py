"""One of TextArena's games for one player."""

import difflib
from typing import Any

import textarena
from textarena.envs.registration import ENV_REGISTRY

from node.environments.env import Env, EnvFactory, EnvResponse, Row, forbid_network
from node.environments.replies import ModelReply
from node.errors import UserError


class Arena(EnvFactory):
    """A game of TextArena's. `options` go to its constructor."""

    def __init__(self, name: str, options: Row) -> None:
        forbid_network()  # Some games download word lists, or have a hosted model play a part.
        if name not in ENV_REGISTRY:
            close = ", ".join(difflib.get_close_matches(name, ENV_REGISTRY, cutoff=0.4))
            raise UserError(f"TextArena has no game {name!r}; similar are: {close}")
        if not all(isinstance(each, int | float) for each in options.values()):
            raise UserError("a game's options must be numbers or booleans, as text may name a file")
        self._name = name
        self._options = options
        game = textarena.make(name, **options)
        try:
            game.reset(num_players=1, seed=0)
        except (AssertionError, ValueError) as error:
            raise UserError(f"{name} is not a game for one player: {error}") from error

    def new_env(self) -> Env:
        return _ArenaEnv(textarena.make(self._name, **self._options))


class _ArenaEnv(Env):
    def __init__(self, game: Any) -> None:
        self._game = self._bare = game
        # The wrappers of observations repeat the history, which an episode already holds.
        while isinstance(self._bare, textarena.Wrapper):
            self._bare = self._bare.env

    def begin(self, seed: int, row: Row) -> str:
        self._game.reset(num_players=1, seed=seed)
        return self._news()

    def answer(self, reply: ModelReply) -> EnvResponse | None:
        is_over, _ = self._game.step(reply.answer)
        return None if is_over else EnvResponse((self._news(),))

    def reward(self) -> float:
        rewards, _ = self._bare.close()
        reward = (rewards or {}).get(0, 0.0)
        # After an invalid move, some games give the reason in the place of the usual -1.
        return -1.0 if isinstance(reward, str) else float(reward)

    def _news(self) -> str:
        _, messages = self._bare.get_observation()
        echo = textarena.ObservationType.PLAYER_ACTION
        return "\n".join(str(text) for _, text, kind in messages if kind is not echo)
