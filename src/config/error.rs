//! Why a setting is invalid, or selects other devices than it appears to.

use std::ops::RangeInclusive;

use thiserror::Error;

/// Why a value is invalid. The message completes the sentence "NAME=value is ...".
#[derive(Clone, Debug, PartialEq, Eq, Error)]
pub enum ValueError {
    /// The value is not an integer in C syntax.
    #[error("not an integer")]
    NotInteger,
    /// A duration is not an integer.
    #[error("not an integer (seconds)")]
    NotSeconds,
    /// The value is neither an integer nor a boolean keyword.
    #[error("not a boolean: use 1 or 0")]
    NotBoolean,
    /// The value names no compression mode.
    #[error("not a compression mode: use auto, off, fast or dense")]
    NotCompressionMode,
    /// The value names no level of profiler events.
    #[error("not a level of profiler events: use calls, network or kernel")]
    NotProfilerEvents,
    /// The integer is outside this range.
    #[error("outside the range {} to {}", .0.start(), .0.end())]
    OutOfRange(RangeInclusive<i64>),
    /// The duration is outside this range of seconds.
    #[error("outside the range {} to {} (seconds)", .0.start(), .0.end())]
    SecondsOutOfRange(RangeInclusive<i64>),
    /// The value names no supported address family.
    #[error("neither AF_INET nor AF_INET6")]
    NotAddressFamily,
    /// The value is not in CIDR notation.
    #[error("not a subnet such as 192.0.2.0/24")]
    NotSubnet,
    /// Text follows the prefix length.
    #[error("not a single subnet")]
    TextAfterSubnet,
    /// The value is not a [`GdrLevel`](super::GdrLevel).
    #[error("neither a number nor a level such as PXB or SYS")]
    NotGdrLevel,
    /// A port, rail or plane field is not a decimal number.
    #[error("not a list of name[:port[:rail[:plane]]]")]
    NotDeviceList,
    /// `NCCL_SOCKET_IFNAME` has one byte, so NCCL ignores it.
    #[error("a single character")]
    SingleCharacter,
}

/// An environment variable whose `value` is invalid, and the effect of that.
#[derive(Debug, Error)]
pub enum ConfigError {
    /// One of `NCCL_RUSTNET_*`. It fails init.
    #[error("{variable}={value} is {reason}")]
    Rejected {
        /// The variable's name.
        variable: String,
        /// The variable's value.
        value: String,
        /// Why `value` is invalid.
        reason: ValueError,
    },
    /// One of NCCL's variables. The default applies.
    #[error("{variable}={value} is {reason}, so it is ignored")]
    Ignored {
        /// The variable's name.
        variable: String,
        /// The variable's value.
        value: String,
        /// Why `value` is invalid.
        reason: ValueError,
    },
    /// One of NCCL's variables. `substitute` applies.
    #[error("{variable}={value} is {reason}, so it is read as {substitute}")]
    Substituted {
        /// The variable's name.
        variable: String,
        /// The variable's value.
        value: String,
        /// Why `value` is invalid.
        reason: ValueError,
        /// The value that is used instead.
        substitute: String,
    },
}

impl ConfigError {
    /// The action that the user should take.
    pub fn get_remedy(&self) -> &'static str {
        match self {
            Self::Rejected { .. } => "Correct it: rustnet will not start.",
            Self::Ignored { .. } | Self::Substituted { .. } => "Correct it or unset it",
        }
    }
}

/// An `entry` of the device list `variable=value` that selects nothing, or more than it names.
#[derive(Clone, Debug, Error)]
#[error("in {variable}={value}, `{entry}` {mismatch}")]
pub struct FilterWarning {
    /// The variable's name.
    pub variable: String,
    /// The variable's value.
    pub value: String,
    /// The text of the entry.
    pub entry: String,
    /// What the entry matches.
    pub mismatch: FilterMismatch,
    /// The value that was probably intended.
    pub suggested_value: Option<String>,
}

impl FilterWarning {
    /// The action that the user should take.
    pub fn get_remedy(&self) -> String {
        match &self.suggested_value {
            Some(value) => format!("You probably mean {}={value}", self.variable),
            None => "Correct the name or remove the entry".into(),
        }
    }
}

/// How an entry of a device list differs from the devices on the host.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
pub enum FilterMismatch {
    /// The entry matches no device.
    #[error("matches none of {}", .device_names.join(", "))]
    NoMatch {
        /// The host's devices.
        device_names: Vec<String>,
    },
    /// The entry is the name of one device, and a prefix of `longer_names`.
    #[error("also matches {}", .longer_names.join(", "))]
    PrefixMatch {
        /// The other devices that the entry matches.
        longer_names: Vec<String>,
    },
}
