"""What the update of SAC, TQC, TD3 and DDPG takes: an actor, its critics, and a minibatch from the replay."""

from vecmask.kernels.arguments import Adam, Floats, Inputs, Ints, Matrix, Net, Parameter, Struct

FIRST_CRITIC, LOWEST_CRITIC, ALL_QUANTILES = range(3)
"""What the actor climbs: in TD3 and DDPG, in SAC, and in TQC."""

CRITIC_LOSS, ACTOR_LOSS, MEAN_LOG_PROB = range(3)
"""The entries of an update's log."""


class Half(Struct):
    """Half of a minibatch, with gradients of its own and room for a block. Its matrices have a column a row.

    :ivar next_actor: picks the next state's action. It is TD3's target, and else the actor itself.
    :ivar pairs: the critics' inputs: each row's features, and then its action
    :ivar values: the outputs of all the critics, one below the other
    :ivar targets: what those of the online critics should be
    """

    rows: Ints
    actor: Net
    next_actor: Net
    critics: list[Net]
    target_critics: list[Net]
    actor_parameters: list[Parameter]
    critic_parameters: list[Parameter]
    pairs: Inputs
    actions: Matrix
    d_actions: Matrix
    d_actions_of_one: Matrix
    log_probs: Floats
    values: Matrix
    targets: Matrix
    losses: Floats
    log: Floats


class Follower(Struct):
    """One tensor of a target net, flat, and that of the net which it follows."""

    target: Floats
    online: Floats


class ContinuousUpdate(Struct):
    """One minibatch. The first half's parameters have Adam's state, and the second's only their gradients.

    :ivar is_soft: the actor gives a mean and a log std for each action, and its entropy counts
    :ivar n_kept: so many of the target critics' outputs make targets, the lowest
    :ivar error_weight: of a critic's squared error. Quantiles have a loss of their own.
    :ivar log_ent_coef: one parameter where it is learnt, and else none
    :ivar noise: standard normal, for the actions in these states
    :ivar next_noise: the same for the next states; or for TD3, what is added to the action
    :ivar task: what the second half's thread has been asked to do
    :ivar patience: how often that thread looks for a task before it gives up
    """

    halves: list[Half]
    actor_adam: Adam
    critic_adam: Adam
    ent_coef_adam: Adam
    log_ent_coef: list[Parameter]
    followers: list[Follower]
    is_soft: int
    objective: int
    n_kept: int
    error_weight: float
    tau: float
    target_entropy: float
    ent_coef: Floats
    inputs: Inputs
    actions: Matrix
    rewards: Floats
    discounts: Floats
    next_inputs: Inputs
    noise: Matrix
    next_noise: Matrix
    log: Floats
    task: Ints
    patience: int
