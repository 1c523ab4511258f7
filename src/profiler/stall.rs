//! The result of a diagnosis, and its text. The serialized names are keys of `rustnet top --json`.

use std::fmt;

use itertools::Itertools;
use serde::Serialize;

use crate::stats::operation::Operation;
use crate::stats::snapshot::ProcessInfo;

const MAX_LISTED_ITEMS: usize = 3;

/// Why an operation has stalled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// The suspects have exited or been killed.
    Dead,
    /// The suspects exist, and are not being scheduled.
    Stopped,
    /// The suspects have called another function, or with another count, data type or root.
    Mismatch,
    /// The suspects have not called or launched it.
    NotEntered,
    /// The suspects have launched it, and their GPUs are still at earlier work.
    GpuNotReached,
    /// The network from the first suspect to the second does not deliver.
    StalledLink,
    /// The suspects' hosts do not answer, or the network to them is down.
    Unreachable,
    /// The events do not show a cause.
    Unknown,
}

/// A rank that a [`Cause`] names.
#[derive(Clone, Debug, Serialize)]
pub struct Suspect {
    /// Its rank in the communicator.
    pub rank: u32,
    /// Its process.
    pub process: ProcessInfo,
    /// Its version of the stalled operation, or else its last operation.
    pub operation: Option<Operation>,
    /// Whether it has destroyed or aborted the communicator.
    #[serde(rename = "closed")]
    pub has_closed: bool,
}

/// A communicator that makes no progress.
#[derive(Clone, Debug, Serialize)]
pub struct Stall {
    /// The communicator's id.
    pub communicator: String,
    /// Its size.
    #[serde(rename = "ranks")]
    pub rank_count: u32,
    /// The number of ranks whose current state is known.
    #[serde(rename = "reporting_ranks")]
    pub reporting_rank_count: usize,
    /// The earliest stalled operation.
    pub operation: Operation,
    /// The time with no progress.
    pub seconds: f64,
    /// Whether events show the operation running. If not, the stall is inferred from the calls.
    #[serde(rename = "observed")]
    pub is_observed: bool,
    /// Why it has stalled.
    pub cause: Cause,
    /// The ranks that `cause` names.
    pub suspects: Vec<Suspect>,
    /// The path of a stalled link.
    pub link: Option<String>,
    /// The ranks that are known to be waiting.
    pub waiting_ranks: Vec<u32>,
    /// The processes of those ranks.
    #[serde(skip)]
    pub waiting_process_ids: Vec<String>,
    /// The network peers of those ranks that are not known to be waiting, or else all of them.
    pub awaited_ranks: Vec<u32>,
    /// The stall of another communicator, in which the first suspect is waiting.
    pub blocked_by: Option<Box<Stall>>,
}

impl Stall {
    /// Returns this stall, and then each one that it is blocked by.
    pub fn iter_chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |stall| stall.blocked_by.as_deref())
    }

    /// Whether every cause along the chain is known.
    pub fn is_conclusive(&self) -> bool {
        self.iter_chain().all(|stall| stall.cause != Cause::Unknown)
    }

    fn write_cause(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let select_form =
            |singular, plural| if self.suspects.len() == 1 { singular } else { plural };
        let (noun, have_verb, be_verb) =
            (select_form("Rank", "Ranks"), select_form("has", "have"), select_form("is", "are"));
        let ranks = format_list(&self.suspects);
        match self.cause {
            Cause::Dead => write!(f, "{noun} {ranks} {have_verb} exited or been killed.")?,
            Cause::Stopped => {
                write!(f, "{noun} {ranks} {be_verb} stopped or not being scheduled.")?
            }
            Cause::Unreachable => {
                write!(f, "{noun} {ranks} {be_verb} unreachable: a host or the network is down.")?
            }
            Cause::NotEntered => write!(
                f,
                "{noun} {ranks} {have_verb} not entered it{}.",
                self.describe_last_operation()
            )?,
            Cause::GpuNotReached => write!(
                f,
                "{noun} {ranks} {have_verb} launched it, but the GPU has not reached its kernel."
            )?,
            Cause::Mismatch => {
                let is_minority = |suspect: &&Suspect| {
                    suspect.operation.map(|operation| operation.arguments)
                        != Some(self.operation.arguments)
                };
                let (other_suspects, reference_suspects): (Vec<_>, Vec<_>) =
                    self.suspects.iter().partition(is_minority);
                let calls = reference_suspects.iter().take(1).chain(&other_suspects).filter_map(
                    |suspect| Some(format!("rank {suspect} called {}", suspect.operation?)),
                );
                write!(f, "The ranks disagree: {}.", format_list(&calls.collect_vec()))?
            }
            Cause::StalledLink => {
                let endpoints = self.suspects.iter().join(" to rank ");
                write!(
                    f,
                    "The link from rank {endpoints} is stalled: {}.",
                    self.link.as_deref().unwrap_or_default()
                )?
            }
            Cause::Unknown => {
                write!(
                    f,
                    "The cause is unknown, from the state of {} of its ranks.",
                    self.reporting_rank_count
                )?;
                if !self.awaited_ranks.is_empty() {
                    write!(f, " They wait for rank {}.", format_list(&self.awaited_ranks))?;
                }
            }
        }
        let (Some(blocker), Some(suspect)) = (&self.blocked_by, self.suspects.first()) else {
            return Ok(());
        };
        let Self { operation, communicator, rank_count, .. } = &**blocker;
        write!(
            f,
            " The process of rank {} waits in {operation} on communicator {communicator} ({rank_count} ranks). ",
            suspect.rank
        )?;
        blocker.write_cause(f)
    }

    fn describe_last_operation(&self) -> String {
        let [suspect] = &self.suspects[..] else { return String::new() };
        let closure_text =
            if suspect.has_closed { ", and has destroyed the communicator" } else { "" };
        match suspect.operation {
            Some(operation) => {
                format!("{closure_text}; its last operation was {}", operation.format_name())
            }
            None => closure_text.into(),
        }
    }
}

/// Joins the first [`MAX_LISTED_ITEMS`] items, and counts the rest.
pub fn format_list(items: &[impl fmt::Display]) -> String {
    let text = items.iter().take(MAX_LISTED_ITEMS).join(", ");
    match items.len().saturating_sub(MAX_LISTED_ITEMS) {
        0 => text,
        omitted_count => format!("{text} and {omitted_count} more"),
    }
}

impl fmt::Display for Suspect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, pid {})", self.rank, self.process.host, self.process.pid)
    }
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operation, communicator, rank_count, seconds, .. } = self;
        // The last snapshot of a rank that is not running can lack its last calls.
        let is_certain = self.is_observed || self.cause == Cause::NotEntered;
        let verb = if is_certain { "has stalled" } else { "appears to have stalled" };
        write!(
            f,
            "{operation} on communicator {communicator} ({rank_count} ranks) {verb} for {seconds:.0} s. "
        )?;
        self.write_cause(f)
    }
}
