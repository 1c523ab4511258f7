//! The ranks' processes, and their exchange of values through the parent.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};
use rustnet_host::BootstrapChannel;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Metric;

/// All ranks send the same variant at the same step.
#[derive(Serialize, Deserialize)]
enum RankMessage<T> {
    /// A value for each rank. The reply has a value from each rank.
    Exchange(Vec<T>),
    /// The last message.
    Metrics(Vec<Metric>),
}

/// The parent's side. Dropping it kills the ranks.
#[derive(Default)]
pub struct RankProcesses {
    children: Vec<Child>,
    channels: Vec<BootstrapChannel>,
}

impl RankProcesses {
    /// Starts the next rank.
    pub fn spawn_rank(&mut self, mut command: Command) -> Result<()> {
        let (parent_socket, child_socket) = UnixStream::pair()?;
        self.children.push(command.stdin(OwnedFd::from(child_socket)).spawn()?);
        self.channels.push(BootstrapChannel::new(parent_socket));
        Ok(())
    }

    /// Serves exchanges until every rank has reported its metrics, and returns those of rank 0.
    pub fn wait_for_metrics(&mut self) -> Result<Vec<Metric>> {
        loop {
            let (mut values_by_source, mut first_metrics) = (Vec::new(), None);
            for (rank, channel) in self.channels.iter_mut().enumerate() {
                match channel.receive_value().with_context(|| format!("rank {rank}"))? {
                    RankMessage::<Value>::Exchange(values) => values_by_source.push(values),
                    RankMessage::Metrics(metrics) => _ = first_metrics.get_or_insert(metrics),
                }
            }
            if let Some(metrics) = first_metrics {
                return Ok(metrics);
            }
            for (rank, channel) in self.channels.iter_mut().enumerate() {
                channel
                    .send_value(&Vec::from_iter(values_by_source.iter().map(|row| &row[rank])))?;
            }
        }
    }
}

impl Drop for RankProcesses {
    fn drop(&mut self) {
        self.children.iter_mut().for_each(|child| _ = child.kill());
        self.children.iter_mut().for_each(|child| _ = child.wait());
    }
}

/// A rank's side. Every rank must call the same methods in the same order.
pub struct Bootstrap {
    channel: BootstrapChannel,
    pub rank: usize,
    pub rank_count: usize,
}

impl Bootstrap {
    pub fn from_stdin(rank: usize, rank_count: usize) -> Result<Self> {
        let channel = BootstrapChannel::new(io::stdin().as_fd().try_clone_to_owned()?);
        Ok(Self { channel, rank, rank_count })
    }

    /// Sends `values[peer]` to each rank, and returns what each rank sent to this one.
    pub fn exchange_values<T>(&mut self, values: Vec<T>) -> Result<Vec<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        self.channel.send_value(&RankMessage::Exchange(values))?;
        Ok(self.channel.receive_value()?)
    }

    /// Returns every rank's `value`.
    pub fn gather_values<T>(&mut self, value: T) -> Result<Vec<T>>
    where
        T: Clone + Serialize + DeserializeOwned,
    {
        self.exchange_values(vec![value; self.rank_count])
    }

    /// Runs `execute_phase` after a barrier. Also returns the seconds from the first rank's start
    /// to the last rank's end.
    pub fn time_phase<T>(&mut self, execute_phase: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        let read_clock_nanoseconds = || {
            let timespec = clock_gettime(ClockId::Monotonic);
            timespec.tv_sec * 1_000_000_000 + timespec.tv_nsec
        };
        self.gather_values(())?;
        let start_time = read_clock_nanoseconds();
        let output = execute_phase()?;
        let intervals = self.gather_values((start_time, read_clock_nanoseconds()))?;
        let first_start_time =
            intervals.iter().map(|(start_time, _)| *start_time).fold(i64::MAX, i64::min);
        let last_end_time = intervals.iter().map(|(_, end_time)| *end_time).fold(0, i64::max);
        Ok((output, (last_end_time - first_start_time) as f64 * 1e-9))
    }

    /// Sends the metrics or the error, and keeps the connections open until the parent is done.
    pub fn report_metrics(mut self, metrics: Result<Vec<Metric>>) -> Result<()> {
        match metrics {
            Ok(metrics) => self.channel.send_value(&RankMessage::<()>::Metrics(metrics))?,
            Err(error) => self.channel.send_error(&format!("{error:#}")),
        }
        _ = self.channel.receive_value::<()>();
        Ok(())
    }
}
