"""Which learner and which network a recipe stands for."""

import torch

from attnpolicy.errors import InputError

from .actor_critic import ActorCritic
from .learner import Learner
from .networks import Network, QNetwork
from .qlearner import QLearner
from .recipes import AnyRecipe
from .settings import StudentRecipe, UnrealRecipe
from .student import Student
from .unreal import UnrealLearner


def make_learner(recipe: AnyRecipe, actions: int, device: torch.device) -> Learner:
    if isinstance(recipe, UnrealRecipe):
        return UnrealLearner(recipe, actions, device)
    if isinstance(recipe, StudentRecipe):
        raise InputError("A student needs its teacher. Go on with `attnpolicy harden` and --resume.")
    return QLearner(recipe, actions, device)


def make_network(recipe: AnyRecipe, actions: int) -> Network:
    if isinstance(recipe, UnrealRecipe):
        return ActorCritic(recipe.frames, recipe.network, actions)
    if isinstance(recipe, StudentRecipe):
        return Student(recipe, actions)
    return QNetwork(recipe.frames, recipe.network, actions)
