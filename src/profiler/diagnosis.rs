//! The cause of a stall, as a pure function of the ranks' states. The job's log and `rustnet top`
//! both call [`diagnose_stalls`].
//!
//! A rank is named only on its own state, or on evidence that its process is not running. No two
//! hosts' clocks are compared.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::report::{Liveness, ProcessReport};
use super::stall::{Cause, Stall, Suspect};
use crate::stats::communicator::CommunicatorState;
use crate::stats::operation::{Function, Operation, Sequence, Stage};

/// The most communicators through which a chain of waits is followed.
const MAX_CHAIN_LEN: usize = 4;

/// One rank whose process has been heard of.
#[derive(Clone, Copy)]
struct Member<'a> {
    report: &'a ProcessReport,
    state: &'a CommunicatorState,
}

/// The known ranks of one communicator, in order.
struct Communicator<'a> {
    members: Vec<Member<'a>>,
}

/// The operation that a stall is reported for.
#[derive(Clone, Copy)]
struct StalledOperation<'a> {
    member: Member<'a>,
    operation: Operation,
}

/// A cause, and the ranks that it names.
struct Finding {
    cause: Cause,
    suspects: Vec<Suspect>,
    /// Replaces the subject.
    operation: Option<Operation>,
    link: Option<String>,
}

/// Returns one entry for each stalled communicator. If several reports describe one rank, the first
/// counts, unless a later one is of another process that is running, or is alive while the first is dead.
pub fn diagnose_stalls(reports: &[ProcessReport]) -> Vec<Stall> {
    let mut communicators = BTreeMap::<_, BTreeMap<_, _>>::new();
    for report in reports {
        for state in &report.communicators {
            let members = communicators.entry((&state.id, state.rank_count)).or_default();
            let member = members.entry(state.rank).or_insert(Member { report, state });
            if member.is_superseded_by(report) {
                *member = Member { report, state };
            }
        }
    }
    let stalls = communicators
        .into_values()
        .filter_map(|members| {
            Communicator { members: members.into_values().collect() }.diagnose_stall()
        })
        .collect_vec();
    stalls.iter().map(|stall| follow_chain(stall, &stalls, &mut Vec::new())).collect()
}

/// Returns `stall`, with the stall of another communicator in which its suspect is waiting.
fn follow_chain<'a>(
    stall: &'a Stall,
    stalls: &'a [Stall],
    visited_ids: &mut Vec<&'a str>,
) -> Stall {
    visited_ids.push(&stall.communicator);
    let is_blocker = |other_stall: &&Stall| {
        !visited_ids.contains(&&*other_stall.communicator)
            && stall.suspects.first().is_some_and(|suspect| {
                other_stall.waiting_process_ids.contains(&suspect.process.id)
            })
    };
    let can_continue = matches!(stall.cause, Cause::NotEntered | Cause::GpuNotReached)
        && visited_ids.len() < MAX_CHAIN_LEN;
    let blocker = stalls.iter().find(is_blocker).filter(|_| can_continue);
    let blocked_by = blocker.map(|blocker| Box::new(follow_chain(blocker, stalls, visited_ids)));
    Stall { blocked_by, ..stall.clone() }
}

impl Member<'_> {
    /// Whether `state` is current.
    fn is_reporting(&self) -> bool {
        self.report.liveness == Liveness::Running
    }

    /// Whether `report`, which has the same rank, is of a later run. With `NCCL_COMM_ID`, each run has
    /// the same communicator ids.
    fn is_superseded_by(&self, report: &ProcessReport) -> bool {
        report.process.id != self.report.process.id
            && match self.report.liveness {
                Liveness::Running => false,
                Liveness::Dead => report.liveness != Liveness::Dead,
                _ => report.liveness == Liveness::Running,
            }
    }

    /// Whether `operation` may be enqueued behind one that waits for another rank. A broadcast counts
    /// in any stage but the last, since NCCL 2.29.2 to 2.32.3 emit no event after its call.
    fn may_be_queued(&self, operation: &Operation) -> bool {
        self.state.operations.iter().any(|other_operation| {
            let is_running = other_operation.stage == Stage::Running;
            if other_operation.sequence != operation.sequence {
                return is_running;
            }
            let is_unfinished_broadcast = other_operation.arguments.function == Function::Broadcast
                && other_operation.stage != Stage::Finished;
            other_operation.seq < operation.seq && (is_running || is_unfinished_broadcast)
        })
    }

    /// Whether the rank has made no progress for `timeout_fraction` of its timeout.
    fn is_idle_for(&self, timeout_fraction: f64) -> bool {
        self.is_reporting()
            && !self.state.is_closed
            && self.state.idle_seconds >= timeout_fraction * self.state.stall_timeout_seconds
    }

    /// Whether the rank has entered `operation`, or `None` if the events cannot show that.
    fn has_entered(&self, operation: &Operation) -> Option<bool> {
        let entered_count = self.state.get_comparable_count(operation.sequence)?;
        self.is_reporting().then_some(entered_count >= operation.seq)
    }

    fn to_suspect(self, operation: Option<&Operation>) -> Suspect {
        Suspect {
            rank: self.state.rank,
            process: self.report.process.clone(),
            operation: operation.copied(),
            has_closed: self.state.is_closed,
        }
    }
}

impl StalledOperation<'_> {
    /// Whether an idle server may wait in it indefinitely.
    fn is_passive(&self) -> bool {
        let arguments = self.operation.arguments;
        arguments.function == Function::Recv
            || (arguments.function == Function::Broadcast
                && arguments.root != self.member.state.rank)
    }

    /// Whether its rank numbers it as the other ranks do.
    fn is_comparable(&self) -> bool {
        self.member.has_entered(&self.operation).is_some()
    }

    /// Whether it can depend on `member`.
    fn can_depend_on(&self, member: &Member<'_>) -> bool {
        self.operation.sequence != Sequence::P2p
            || [self.operation.arguments.root, self.member.state.rank].contains(&member.state.rank)
    }
}

impl Finding {
    /// Returns `None` if there is no suspect.
    fn new(cause: Cause, suspects: impl Iterator<Item = Suspect>) -> Option<Self> {
        let suspects = suspects.collect_vec();
        (!suspects.is_empty()).then_some(Self { cause, suspects, operation: None, link: None })
    }
}

impl<'a> Communicator<'a> {
    fn diagnose_stall(&self) -> Option<Stall> {
        if !self.members.iter().any(|member| member.is_idle_for(1.0)) {
            return None;
        }
        let running_subject = self.find_running_subject();
        if let Some(subject) = running_subject.filter(|subject| !self.is_idle_wait(subject)) {
            return Some(self.build_stall(subject, self.find_cause(subject)));
        }
        let diagnose_passive_wait = || {
            let subject = running_subject?;
            let finding = self
                .find_absent_ranks(subject, &[Liveness::Dead, Liveness::Stopped])
                .or_else(|| self.find_stalled_link(subject))?;
            Some(self.build_stall(subject, Some(finding)))
        };
        self.diagnose_from_calls().or_else(diagnose_passive_wait)
    }

    /// Returns the earliest operation that is running with no progress. Ranks reach their timeouts
    /// at slightly different times, so once one has, half of the timeout is enough for the others.
    fn find_running_subject(&self) -> Option<StalledOperation<'a>> {
        let list_subjects = |timeout_fraction| {
            let members =
                self.members.iter().filter(move |member| member.is_idle_for(timeout_fraction));
            members.flat_map(|&member| {
                member
                    .state
                    .iter_running_operations()
                    .map(move |&operation| StalledOperation { member, operation })
            })
        };
        let is_passive = list_subjects(1.0).map(|subject| self.is_idle_wait(&subject)).min()?;
        list_subjects(0.5)
            .filter(|subject| self.is_idle_wait(subject) == is_passive)
            .min_by_key(|subject| (subject.operation.sequence, subject.operation.seq))
    }

    /// Whether `subject` waits for a sender that is not known to have begun.
    fn is_idle_wait(&self, subject: &StalledOperation<'_>) -> bool {
        let is_entered_root = |member: &Member<'_>| {
            member.state.rank == subject.operation.arguments.root
                && member.has_entered(&subject.operation) == Some(true)
        };
        subject.is_passive()
            && !(subject.is_comparable() && self.members.iter().any(is_entered_root))
    }

    /// Finds a stall that no network or kernel event shows: a synchronizing collective that one rank
    /// has called, and that another has not called alike.
    fn diagnose_from_calls(&self) -> Option<Stall> {
        let is_active = |member: &Member<'_>| {
            member.is_reporting() && !member.state.is_closed && !member.is_idle_for(0.5)
        };
        if self.members.iter().any(is_active) {
            return None;
        }
        let idle_members = self.members.iter().filter(|member| member.is_idle_for(1.0));
        let subjects = idle_members.flat_map(|&member| {
            member
                .state
                .operations
                .iter()
                .map(move |&operation| StalledOperation { member, operation })
        });
        let candidates = subjects.filter(|StalledOperation { operation, .. }| {
            operation.sequence == Sequence::Call
                && operation.arguments.function.is_synchronizing()
                && operation.stage != Stage::Finished
        });
        let mut candidates = candidates
            .sorted_by_key(|subject| subject.operation.seq)
            .unique_by(|subject| subject.operation.seq);
        candidates.find_map(|subject| {
            let is_behind = |member: &Member<'_>| {
                member.state.call_count.is_some_and(|call_count| call_count < subject.operation.seq)
            };
            let lagging_ranks =
                Self { members: self.members.iter().copied().filter(is_behind).collect() };
            let finding = lagging_ranks
                .find_absent_ranks(subject, &[Liveness::Dead, Liveness::Stopped])
                .or_else(|| self.find_mismatch(subject))
                .or_else(|| self.find_not_entered(subject))?;
            Some(self.build_stall(subject, Some(finding)))
        })
    }

    /// Each cause can produce the symptoms of those after it. A missing answer is the weakest evidence.
    fn find_cause(&self, subject: StalledOperation<'a>) -> Option<Finding> {
        self.find_absent_ranks(subject, &[Liveness::Dead, Liveness::Stopped])
            .or_else(|| self.find_mismatch(subject))
            .or_else(|| self.find_not_entered(subject))
            .or_else(|| self.find_waiting_gpus(subject))
            .or_else(|| self.find_absent_ranks(subject, &[Liveness::Unresponsive]))
            .or_else(|| self.find_stalled_link(subject))
            .or_else(|| self.find_absent_ranks(subject, &[Liveness::Unreachable]))
    }

    /// Finds the ranks in the first of `liveness_values` that any rank is in.
    fn find_absent_ranks(
        &self,
        subject: StalledOperation<'a>,
        liveness_values: &[Liveness],
    ) -> Option<Finding> {
        liveness_values.iter().find_map(|&liveness| {
            let cause = match liveness {
                Liveness::Running => return None,
                Liveness::Dead => Cause::Dead,
                Liveness::Stopped | Liveness::Unresponsive => Cause::Stopped,
                Liveness::Unreachable => Cause::Unreachable,
            };
            let members = self.members.iter().filter(|member| {
                member.report.liveness == liveness && subject.can_depend_on(member)
            });
            let sequence = subject.operation.sequence;
            Finding::new(
                cause,
                members.map(|member| member.to_suspect(member.state.find_last_operation(sequence))),
            )
        })
    }

    /// Finds the earliest collective up to `subject` on whose arguments the ranks disagree. With no
    /// majority, every rank is a suspect.
    fn find_mismatch(&self, subject: StalledOperation<'a>) -> Option<Finding> {
        let Operation { sequence, seq: last_seq, .. } = subject.operation;
        let mut calls_by_seq = BTreeMap::<_, Vec<_>>::new();
        for member in
            self.members.iter().filter(|member| member.has_entered(&subject.operation).is_some())
        {
            for operation in &member.state.operations {
                if operation.sequence == sequence && operation.seq <= last_seq {
                    calls_by_seq.entry(operation.seq).or_default().push((*member, operation));
                }
            }
        }
        calls_by_seq.into_values().find_map(|calls| {
            let counts_by_arguments =
                calls.iter().counts_by(|(_, operation)| operation.arguments.to_comparable());
            if counts_by_arguments.len() < 2
                || calls.iter().all(|(_, operation)| operation.stage == Stage::Finished)
            {
                return None;
            }
            let majority = counts_by_arguments
                .iter()
                .max_set_by_key(|(_, rank_count)| **rank_count)
                .into_iter()
                .exactly_one()
                .ok();
            let (majority_calls, other_calls): (Vec<_>, Vec<_>) =
                calls.iter().partition(|(_, operation)| {
                    majority.is_some_and(|(arguments, _)| {
                        *arguments == operation.arguments.to_comparable()
                    })
                });
            let (_, operation) = majority_calls.first().or(other_calls.first())?;
            let suspects =
                other_calls.iter().map(|(member, operation)| member.to_suspect(Some(operation)));
            Some(Finding {
                operation: Some(**operation),
                ..Finding::new(Cause::Mismatch, suspects)?
            })
        })
    }

    fn find_not_entered(&self, subject: StalledOperation<'a>) -> Option<Finding> {
        let operation = subject.operation;
        let members = self.members.iter().filter(|member| {
            subject.is_comparable() && member.has_entered(&operation) == Some(false)
        });
        let suspects = members
            .map(|member| member.to_suspect(member.state.find_last_operation(operation.sequence)));
        Finding::new(Cause::NotEntered, suspects)
    }

    /// Where numbers cannot be compared, a rank's oldest running collective is the evidence.
    fn find_waiting_gpus(&self, subject: StalledOperation<'a>) -> Option<Finding> {
        let Operation { sequence, seq, .. } = subject.operation;
        let suspects =
            self.members.iter().filter(|member| member.is_idle_for(0.5)).filter_map(|member| {
                let operation = if subject.is_comparable()
                    && member.has_entered(&subject.operation).is_some()
                {
                    member.state.find_operation(sequence, seq)?
                } else if sequence == Sequence::P2p {
                    return None;
                } else {
                    member
                        .state
                        .iter_running_operations()
                        .find(|operation| operation.sequence == sequence)?
                };
                (operation.has_gpu_started == Some(false) && !member.may_be_queued(operation))
                    .then(|| member.to_suspect(Some(operation)))
            });
        Finding::new(Cause::GpuNotReached, suspects)
    }

    /// The suspects are the two ends, the sender first.
    fn find_stalled_link(&self, subject: StalledOperation<'a>) -> Option<Finding> {
        let members = || self.members.iter().filter(|member| subject.can_depend_on(member));
        members().filter(|member| member.is_idle_for(0.5)).find_map(|member| {
            let mut links = member
                .report
                .stalled_links
                .iter()
                .filter(|link| link.seconds >= member.state.stall_timeout_seconds / 2.0);
            links.find_map(|link| {
                let peer = members().find(|peer| {
                    peer.report.process.id == link.peer_id && peer.state.rank != member.state.rank
                })?;
                let endpoints = if link.is_send { [member, peer] } else { [peer, member] };
                let finding = Finding::new(
                    Cause::StalledLink,
                    endpoints.iter().map(|endpoint| endpoint.to_suspect(None)),
                )?;
                Some(Finding { link: Some(link.path.clone()), ..finding })
            })
        })
    }

    fn build_stall(&self, subject: StalledOperation<'a>, finding: Option<Finding>) -> Stall {
        let Finding { cause, suspects, operation, link } = finding.unwrap_or(Finding {
            cause: Cause::Unknown,
            suspects: Vec::new(),
            operation: None,
            link: None,
        });
        let is_waiting = |member: &&Member<'_>| {
            let Operation { sequence, seq, .. } = subject.operation;
            let is_finished = member
                .state
                .find_operation(sequence, seq)
                .is_some_and(|operation| operation.stage == Stage::Finished);
            let is_running =
                |&operation| !self.is_idle_wait(&StalledOperation { member: **member, operation });
            member.is_idle_for(0.5)
                && (member.state.rank == subject.member.state.rank
                    || member.state.iter_running_operations().any(is_running)
                    || (member.has_entered(&subject.operation) == Some(true) && !is_finished))
        };
        let waiting_members = self.members.iter().filter(is_waiting).collect_vec();
        let waiting_ranks = waiting_members.iter().map(|member| member.state.rank).collect_vec();
        let awaited_ranks = waiting_members
            .iter()
            .flat_map(|member| &member.state.awaited_ranks)
            .copied()
            .sorted()
            .dedup();
        let (awaited_waiting_ranks, awaited_other_ranks): (Vec<_>, Vec<_>) =
            awaited_ranks.partition(|rank| waiting_ranks.binary_search(rank).is_ok());
        let state = subject.member.state;
        Stall {
            communicator: state.id.clone(),
            rank_count: state.rank_count,
            reporting_rank_count: self
                .members
                .iter()
                .filter(|member| member.is_reporting())
                .count(),
            operation: operation.unwrap_or(subject.operation),
            seconds: waiting_members
                .iter()
                .map(|member| member.state.idle_seconds)
                .fold(0.0, f64::max),
            is_observed: subject.operation.stage == Stage::Running,
            cause,
            suspects,
            link,
            awaited_ranks: if awaited_other_ranks.is_empty() {
                awaited_waiting_ranks
            } else {
                awaited_other_ranks
            },
            waiting_process_ids: waiting_members
                .iter()
                .map(|member| member.report.process.id.clone())
                .collect(),
            waiting_ranks,
            blocked_by: None,
        }
    }
}
