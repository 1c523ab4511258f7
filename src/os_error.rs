//! A failed system or verbs call, in a form that can be cloned, cached and sent to the peer.

use std::io;

use serde::{Deserialize, Serialize};

pub use crate::sys::rlimit::append_remedy;
use crate::sys::rlimit::find_pinning_remedy;

/// `Display` gives the error followed by its remedy.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{}", append_remedy(.description, .remedy.as_deref()))]
pub struct OsError {
    /// The errno, if the error has one.
    pub errno: Option<i32>,
    /// The text of the `io::Error`.
    pub description: String,
    /// Computed where the call failed, since it quotes that process's resource limits.
    pub remedy: Option<String>,
}

impl OsError {
    /// Copies `error`, with no remedy.
    pub fn new(error: &io::Error) -> Self {
        Self { errno: error.raw_os_error(), description: error.to_string(), remedy: None }
    }

    /// Copies the error of a call that pins host memory, whose remedy may be a higher memlock
    /// limit.
    pub fn from_pinning(error: &io::Error) -> Self {
        Self { remedy: find_pinning_remedy(error), ..Self::new(error) }
    }
}
