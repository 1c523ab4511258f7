//! The test of one RDMA path, for both path selection and `rustnet doctor --peer`.

use std::time::{Duration, Instant};

use crate::transport::rdma::qp_set::{ProbeError, QpSet};
use crate::wire::address::{PathRecord, mtu_to_bytes};
use crate::wire::qp_connect::ConnectReply;

/// The number of writes on each QP in one round trip of a [`LossTest`].
const LOSS_TEST_BURST_WRITES: usize = 8;

/// Further round trips of a probe, one after another, which a path that loses packets fails.
///
/// One long burst would not do: a NAK repairs a loss within a burst at once. Only the loss of the
/// last packet or its ACK waits for the QP's timeout, and that is what stalls a job.
#[derive(Clone, Copy)]
pub struct LossTest {
    /// How many round trips must complete.
    pub round_trip_count: u32,
    /// No round trip starts later than this, so that a slow path with no loss passes.
    pub max_duration: Duration,
}

/// Full-MTU RDMA writes on each QP of a new path, with a deadline for each round trip.
pub struct PathProbe {
    qp_set: QpSet,
    packet_bytes: usize,
    timeout: Duration,
    start_time: Instant,
    /// When the current round trip began.
    post_time: Instant,
    /// Its `round_trip_count` is the number that has yet to start.
    loss_test: Option<LossTest>,
    min_round_trip_time: Duration,
}

impl PathProbe {
    /// Moves `qp_set` to RTS with the peer's `reply`, and posts one write on each QP. `path` is its
    /// first rail. `timeout` starts after the transitions, which can block on address resolution.
    pub fn start_probe(
        mut qp_set: QpSet,
        reply: &ConnectReply,
        path: &PathRecord,
        timeout: Duration,
    ) -> Result<Self, ProbeError> {
        qp_set.connect_qps(reply)?;
        qp_set.post_probe(1)?;
        let start_time = Instant::now();
        Ok(Self {
            qp_set,
            packet_bytes: mtu_to_bytes(path.mtu),
            timeout,
            start_time,
            post_time: start_time,
            loss_test: None,
            min_round_trip_time: Duration::MAX,
        })
    }

    /// Sets the round trips that follow the first.
    #[must_use]
    pub fn with_loss_test(self, loss_test: Option<LossTest>) -> Self {
        Self { loss_test, ..self }
    }

    /// Returns whether the last round trip has completed, or [`ProbeError::Timeout`] if one has not
    /// and `now` is past its deadline.
    pub fn poll(&mut self, now: Instant) -> Result<bool, ProbeError> {
        let elapsed_time = now.saturating_duration_since(self.post_time);
        if !self.qp_set.poll_probe()? {
            let Self { timeout, packet_bytes, .. } = *self;
            let error = ProbeError::Timeout { timeout, packet_bytes };
            return if elapsed_time < timeout { Ok(false) } else { Err(error) };
        }
        self.min_round_trip_time = self.min_round_trip_time.min(elapsed_time);
        let Some(loss_test) = self.loss_test.as_mut().filter(|loss_test| {
            loss_test.round_trip_count > 0 && now < self.start_time + loss_test.max_duration
        }) else {
            return Ok(true);
        };
        loss_test.round_trip_count -= 1;
        self.qp_set.post_probe(LOSS_TEST_BURST_WRITES)?;
        self.post_time = Instant::now();
        Ok(false)
    }

    /// The shortest round trip so far, including the delay until it was polled.
    pub fn min_round_trip_time(&self) -> Duration {
        self.min_round_trip_time
    }

    /// Returns the QPs, which are ready for traffic once [`Self::poll`] has returned true.
    pub fn into_qp_set(self) -> QpSet {
        self.qp_set
    }
}
