//! The interface through which an [`Initiator`](super::initiator::Initiator) selects a path.

use std::task::Waker;
use std::time::Instant;

use super::{PollInterval, StepPriority};
use crate::transport::{FailureSummary, SendPath};
use crate::wire::control::ControlEvent;
use crate::wire::message::{PathId, PathInfoReply};

/// The preference for a path. A better one compares as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PathPriority {
    /// The ports that NCCL chose, or TCP where RDMA is impossible.
    Primary,
    /// The ports that NCCL chose, over addresses that the GID and partition variables do not
    /// select, while the selected ones may only have timed out transiently.
    DeselectedAddress,
    /// Any other RDMA path.
    AlternateNic,
    /// TCP between hosts that both have RDMA.
    TcpFallback,
}

/// Why a path is being selected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SelectionGoal {
    /// The connection's first path.
    Connect,
    /// Any path that works, quickly.
    Failover {
        /// Whether to probe the path in use first, since it may only be congested.
        should_reprobe_current: bool,
    },
    /// A path with a better priority than this, which is that of the path in use.
    Failback(PathPriority),
}

/// A path that is connected at both ends, and not yet in use.
pub struct SelectedPath {
    /// The sender's half.
    pub path: Box<dyn SendPath>,
    /// Identifies the receiver's half.
    pub path_id: PathId,
    /// How the path compares with what NCCL chose.
    pub priority: PathPriority,
    /// Why no better path was selected. Only for display.
    pub reason: Option<String>,
}

/// How a connection takes part in a failover or failback. Of the connections that have the same
/// path to a peer and the same goal, one selects a path, and the others adopt its result.
pub enum SelectionRole {
    /// This connection selects. It needs the peer's `PathInfoReply` for that.
    Leader,
    /// Another connection selects, and wakes this one when it has found a path.
    Waiter,
    /// Another connection has found a path, and a selection of that path alone has begun.
    Follower,
    /// The selection of another connection has ended without a new path, with this result.
    Finished(SelectionResult),
}

/// The result of [`PathSelector::poll`]. All but `Pending` end the selection.
pub enum SelectionResult {
    /// The selector waits for an event, or with [`PollInterval::Fast`] for a completion.
    Pending(PollInterval),
    /// A path works.
    Selected(SelectedPath),
    /// The path in use passed a probe, so its stall is congestion.
    Congested,
    /// No path works.
    NoPath(NoPathReason),
}

/// Why a selection ended without a path.
#[derive(Debug, thiserror::Error)]
pub enum NoPathReason {
    /// [`PathSelector::cancel_selection`] was called.
    #[error("path selection was canceled")]
    Abandoned,
    /// The path in use has turned out to be the best that can work, so failback is to stop.
    #[error("no better path exists")]
    NoBetterPath,
    /// The path that another connection found has failed, so a new selection is due at once.
    #[error("the path that another connection selected has failed")]
    DecisionRevoked,
    /// Every candidate failed or was skipped.
    #[error("{explanation}")]
    Exhausted {
        /// The failures, with advice. Only for display.
        explanation: String,
    },
    /// As `Exhausted`, for a first connection that may not use TCP, if an outage can be the cause.
    #[error("{explanation}")]
    ConnectOutage {
        /// The failures, with advice. Only for display.
        explanation: String,
    },
}

/// Tries candidate paths until one works.
pub trait PathSelector: Send {
    /// Asks to start a failover or failback. `waker` is woken when a
    /// [`Waiter`](SelectionRole::Waiter) should ask again.
    fn request_selection(
        &mut self,
        _goal: SelectionGoal,
        _waker: &Waker,
        _now: Instant,
    ) -> SelectionRole {
        SelectionRole::Leader
    }
    /// Gives up a [`SelectionRole`] that was for a goal other than `goal`.
    fn update_goal(&mut self, _goal: Option<SelectionGoal>) {}
    /// Starts a selection among the peer's ports and addresses in `path_info`.
    fn begin_selection(&mut self, path_info: PathInfoReply, goal: SelectionGoal, now: Instant);
    /// Consumes `event` if it belongs to the selection, and else returns it. It does not block.
    fn handle_event(&mut self, event: ControlEvent, now: Instant) -> Option<ControlEvent>;
    /// Advances the selection. It may block in verbs calls.
    fn poll(&mut self, now: Instant) -> SelectionResult;
    /// Advances the selection as far as needs no verbs call that blocks, and never ends it. Returns
    /// [`PollInterval::WouldBlock`] if [`Self::poll`] is due, with `first_step_priority` for a step
    /// that no QP and no other connection waits for.
    fn poll_nonblocking(
        &mut self,
        first_step_priority: StepPriority,
        _now: Instant,
    ) -> PollInterval {
        PollInterval::WouldBlock(first_step_priority)
    }
    /// Makes the selection end in [`SelectionResult::NoPath`] as soon as no reply is outstanding.
    fn cancel_selection(&mut self);
    /// Records that the selected path is now in use, and the fault of the previous one, if any.
    fn commit_decision(&mut self, previous_failure: Option<&FailureSummary>, now: Instant);
}
