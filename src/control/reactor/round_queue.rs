//! Limits the sockets that wait for the answer to a SYN, since they take the job's descriptors.
//!
//! A round reserves a socket for each of its address pairs before it starts, so that attempts on a
//! dead interface cannot keep it from trying a working one.

use std::collections::{BTreeMap, HashMap};

use rustix::process::{Resource, getrlimit};

use super::Key;
use crate::control::retry::RoundPriority;

const MAX_SOCKET_COUNT: u64 = 1024;
/// The sockets take at most one in this many of `RLIMIT_NOFILE`.
const DESCRIPTORS_PER_SOCKET: u64 = 8;

/// A priority, and then the order of arrival.
type QueuePosition = (RoundPriority, u64);

/// The rounds that wait to start, and the sockets that each connector has reserved.
pub(super) struct RoundQueue {
    max_socket_count: usize,
    /// The key of each round, and how many sockets it needs.
    rounds: BTreeMap<QueuePosition, (Key, usize)>,
    positions: HashMap<Key, QueuePosition>,
    last_seq: u64,
    /// The sum over `rounds`.
    queued_socket_count: usize,
    reservations: HashMap<Key, usize>,
    /// The sum over `reservations`.
    reserved_socket_count: usize,
}

impl RoundQueue {
    /// Returns a queue whose limit follows from this process's limit on open files.
    pub fn from_rlimit() -> Self {
        let descriptor_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self::new(MAX_SOCKET_COUNT.min(descriptor_limit / DESCRIPTORS_PER_SOCKET) as usize)
    }

    fn new(max_socket_count: usize) -> Self {
        Self {
            max_socket_count,
            rounds: BTreeMap::new(),
            positions: HashMap::new(),
            last_seq: 0,
            queued_socket_count: 0,
            reservations: HashMap::new(),
            reserved_socket_count: 0,
        }
    }

    /// Each priority leaves sockets for those above it.
    fn get_limit(&self, priority: RoundPriority) -> usize {
        match priority {
            RoundPriority::Urgent => self.max_socket_count,
            RoundPriority::Normal => self.max_socket_count * 3 / 4,
            RoundPriority::Background => self.max_socket_count / 2,
        }
    }

    /// Queues a round of `key` that needs `socket_count` sockets. Returns whether it may have to wait.
    pub fn push(&mut self, key: Key, priority: RoundPriority, socket_count: usize) -> bool {
        self.cancel_round(key);
        self.last_seq += 1;
        self.rounds.insert((priority, self.last_seq), (key, socket_count));
        self.positions.insert(key, (priority, self.last_seq));
        self.queued_socket_count += socket_count;
        self.reserved_socket_count + self.queued_socket_count > self.get_limit(priority)
    }

    /// Changes the priority of the round of `key`, if one is queued.
    pub fn set_priority(&mut self, key: Key, priority: RoundPriority) {
        if let Some(position) = self.positions.get_mut(&key)
            && let Some(round) = self.rounds.remove(position)
        {
            position.0 = priority;
            self.rounds.insert(*position, round);
        }
    }

    /// Removes the round of `key`, if one is queued.
    pub fn cancel_round(&mut self, key: Key) {
        let round = self.positions.remove(&key).and_then(|position| self.rounds.remove(&position));
        self.queued_socket_count -= round.map_or(0, |(_, socket_count)| socket_count);
    }

    /// Records that the connector of `key` now has `socket_count` sockets open or reserved.
    pub fn set_reservation(&mut self, key: Key, socket_count: usize) {
        let old_count = match socket_count {
            0 => self.reservations.remove(&key),
            _ => self.reservations.insert(key, socket_count),
        };
        self.reserved_socket_count += socket_count;
        self.reserved_socket_count -= old_count.unwrap_or(0);
    }

    /// Forgets the connector of `key`.
    pub fn remove_connector(&mut self, key: Key) {
        self.cancel_round(key);
        self.set_reservation(key, 0);
    }

    /// Returns the key of the first round if it can start. One that exceeds the limit runs alone.
    pub fn find_ready_key(&self) -> Option<Key> {
        let (&(priority, _), &(key, socket_count)) = self.rounds.first_key_value()?;
        let can_start = self.reserved_socket_count == 0
            || self.reserved_socket_count + socket_count <= self.get_limit(priority);
        can_start.then_some(key)
    }

    /// Removes that round. The caller starts it, and sets its reservation.
    pub fn pop_ready_key(&mut self) -> Option<Key> {
        self.find_ready_key().inspect(|key| self.cancel_round(*key))
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::RoundPriority::{Background, Normal, Urgent};
    use super::*;

    const PAIR_COUNT: usize = 4;

    fn start_rounds(queue: &mut RoundQueue) -> Vec<Key> {
        let start_round =
            || queue.pop_ready_key().inspect(|key| queue.set_reservation(*key, PAIR_COUNT));
        iter::from_fn(start_round).collect()
    }

    #[test]
    fn rounds_start_by_priority_and_leave_sockets_for_urgent_ones() {
        let mut queue = RoundQueue::new(4 * PAIR_COUNT);
        for key in 0..10 {
            queue.push(key, if key < 5 { Background } else { Normal }, PAIR_COUNT);
        }
        assert_eq!(start_rounds(&mut queue), [5, 6, 7]);
        [3, 4].into_iter().for_each(|key| queue.set_priority(key, Urgent));
        assert_eq!(start_rounds(&mut queue), [3]);
        [3, 5, 8].into_iter().for_each(|key| queue.remove_connector(key));
        assert_eq!(start_rounds(&mut queue), [4]);
        [4, 6, 7].into_iter().for_each(|key| queue.remove_connector(key));
        assert_eq!(start_rounds(&mut queue), [9, 0]);
    }

    #[test]
    fn round_that_exceeds_the_limit_runs_exclusively() {
        let mut queue = RoundQueue::new(PAIR_COUNT - 1);
        assert!(queue.push(0, Urgent, PAIR_COUNT) && queue.push(1, Urgent, PAIR_COUNT));
        assert_eq!(start_rounds(&mut queue), [0]);
    }
}
