//! Coordination between the ranks of one host, which share no channel and may not know each other.
//!
//! | Mechanism | Use it for | Lifetime | Visible to | Blocks |
//! |---|---|---|---|---|
//! | [`flags`] | a boolean, or a small value encoded in an offset | the process | processes with the same `/dev/shm` | no |
//! | [`presence`] | counting the processes of a group | the process | the network namespace | no |
//! | [`shared_directory`] | a costly result that one rank computes for all | about ten seconds | the user's processes with the same `TMPDIR` | until a deadline |
//!
//! Prefer the first two: the kernel removes their state when a process exits, so none goes stale.
//! A flag cannot be counted and a presence is slow to query. Neither carries data or excludes
//! another process. Where a mechanism is unavailable, each rank behaves as if it were alone.

pub mod flags;
pub mod presence;
pub mod shared_directory;
