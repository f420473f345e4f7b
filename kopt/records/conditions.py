"""What a winner's verdict rests on, beside the layouts of its inputs. The guard checks it all again."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Conditions:
    # Digests of all that the task's code can reach, by name; a name may have none. Empty in a campaign stored
    # before there were any.
    settings: dict[str, str] = field(default_factory=dict)
    is_deep: bool = True  # whether some of it is of the kinds that take more code to read
    imports_own_code: bool = False  # whether some of it is in other files of the user's
    varying: dict[str, tuple[str, ...]] = field(default_factory=dict)  # what calls set, with its tensors' layouts
    written: tuple[str, ...] = ()  # the inputs and the module's tensors that a call changes in place
    same: dict[str, str] = field(default_factory=dict)  # inputs that are the very tensor that an earlier input is
    has_empty_arguments: bool = False  # containers with no leaves, which no path shows
    opposite_modes: tuple[str, ...] = ()  # the submodules that are not in the module's own mode
    # Of tasks with a backward pass:
    frozen: tuple[str, ...] = ()  # the parameters that need no gradient
    dropout_rates: dict[str, float] = field(default_factory=dict)  # of the submodules that drop, by path
    dropout_modes: tuple[str, ...] = ()  # those in which it calls dropout functions
    autocast_types: tuple[str, ...] = ()  # of its result's tensors, under the autocast that its precision allows
