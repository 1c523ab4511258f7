//! Sends `tracing` events to NCCL's logger, or to stderr where NCCL would not print them.
//!
//! | Event | NCCL level | Subsystems | Printed |
//! |---|---|---|---|
//! | `error!` | WARN | all | always, and on stderr |
//! | `warn!` | INFO | all | always, once for each distinct text |
//! | `info!` | INFO | INIT, NET | from `NCCL_DEBUG=INFO` |
//! | `debug!` | INFO | NET | from `NCCL_DEBUG=INFO`, with NET in `NCCL_DEBUG_SUBSYS` |
//! | `trace!` | TRACE | NET | at `NCCL_DEBUG=TRACE`, with NET in `NCCL_DEBUG_SUBSYS` |
//!
//! A release build of NCCL compiles out its own `TRACE` macro, but its logger still prints a
//! plugin's lines of that level. An event above `tracing`'s maximum level costs one load and one
//! branch, and does not evaluate its fields.

use std::collections::HashSet;
use std::ffi::c_ulong;
use std::fmt::{self, Write as _};
use std::hash::BuildHasher;
use std::io::{self, Write as _};
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;
use rustnet_bindings::nccl::{NCCL_INIT, NCCL_LOG_INFO, NCCL_LOG_TRACE, NCCL_LOG_WARN, NCCL_NET};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::config::get_settings;
use crate::sys::logger::NcclLogger;

const ALL_SUBSYSTEMS: c_ulong = c_ulong::MAX;

static LOGGER: Mutex<Option<NcclLogger>> = Mutex::new(None);

/// Installs the global subscriber. A later call with a `logger` replaces the previous logger.
pub fn install_logger(logger: Option<NcclLogger>) {
    // This fails on a repeated call, and if a program that links this crate has its own subscriber.
    _ = tracing::subscriber::set_global_default(NcclSubscriber::default());
    if logger.is_some() {
        *LOGGER.lock() = logger;
        tracing::callsite::rebuild_interest_cache();
    }
}

#[derive(Default)]
struct NcclSubscriber {
    /// Hashes, since each failover adds a warning of some hundred bytes.
    logged_warnings: Mutex<HashSet<u64>>,
}

impl NcclSubscriber {
    /// Deduplicates warnings, since many connections can detect the same condition.
    fn is_first_occurrence(&self, warning: &str) -> bool {
        const MAX_LOGGED_WARNINGS: usize = 4096;
        let mut logged_warnings = self.logged_warnings.lock();
        if logged_warnings.len() == MAX_LOGGED_WARNINGS {
            logged_warnings.clear();
        }
        let hash = logged_warnings.hasher().hash_one(warning);
        logged_warnings.insert(hash)
    }
}

/// Returns the most verbose level whose events NCCL prints under `NCCL_DEBUG`.
fn get_nccl_level_filter() -> LevelFilter {
    match get_settings().debug.as_deref().map(str::to_ascii_uppercase).as_deref() {
        Some("TRACE") => LevelFilter::TRACE,
        Some("INFO" | "ABORT") => LevelFilter::DEBUG,
        Some("WARN") => LevelFilter::ERROR,
        _ => LevelFilter::OFF,
    }
}

/// Returns the most verbose level that is formatted. `info!` always reaches NCCL's logger, which
/// applies its own filter.
fn get_max_level() -> LevelFilter {
    // Without a logger this may run in the library's constructor, too early to read the settings.
    if LOGGER.lock().is_none() {
        return LevelFilter::INFO;
    }
    get_nccl_level_filter().max(LevelFilter::INFO)
}

/// Whether NCCL's log, which is stdout or `NCCL_DEBUG_FILE`, is the same file as stderr.
fn is_nccl_log_stderr() -> bool {
    let get_file_id = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
    let log_stat = match &get_settings().debug_file {
        Some(path) => rustix::fs::stat(path),
        None => rustix::fs::fstat(io::stdout()),
    };
    log_stat.map(get_file_id) == rustix::fs::fstat(io::stderr()).map(get_file_id)
}

/// Escapes the control characters in `text`, so that a string from a peer cannot forge a log line
/// or send escape sequences to a terminal.
pub fn escape_control_chars(text: &str) -> String {
    let mut escaped_text = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_ascii_graphic() {
            escaped_text.push(character);
        } else {
            escaped_text.extend(character.escape_debug());
        }
    }
    escaped_text
}

/// Formats the prefix, the message, and then each other field as ` name=value`.
fn format_event(event: &Event<'_>) -> String {
    let (mut message, mut fields) = (String::from("rustnet:"), String::new());
    event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
        _ = match field.name() {
            "message" => write!(message, " {value:?}"),
            name => write!(fields, " {name}={value:?}"),
        }
    });
    message + &fields
}

/// Logs, once for each process, why calls fail in a forked child.
///
/// Another thread may have held any lock at the fork, so this uses neither the allocator,
/// `tracing`, NCCL's logger nor the lock of `Stderr`.
#[cold]
pub(crate) fn log_call_after_fork() {
    const FORKED_CHILD_MESSAGE: &str = "rustnet: called in a forked child, which inherits none of the plugin's \
        threads and connections (ncclInvalidUsage). Start processes that use NCCL with spawn or \
        exec, or fork before the first communicator is created\n";
    static LOGGED_PID: AtomicU32 = AtomicU32::new(0);
    let pid = std::process::id();
    if LOGGED_PID.swap(pid, Ordering::Relaxed) != pid {
        _ = rustix::io::write(io::stderr(), FORKED_CHILD_MESSAGE.as_bytes());
    }
}

/// Passes `text` to `logger`, and returns whether a warning or error needs no copy on stderr.
fn log_to_nccl(logger: NcclLogger, level: Level, text: &str) -> bool {
    let is_printed = level <= get_nccl_level_filter();
    match level {
        // PyTorch shows NCCL's last WARN as the cause of a failure, so only errors may use it.
        Level::ERROR => logger.write_message(NCCL_LOG_WARN, ALL_SUBSYSTEMS, text),
        Level::WARN if is_printed => logger.write_message(NCCL_LOG_INFO, ALL_SUBSYSTEMS, text),
        Level::WARN => {}
        Level::INFO => logger.write_message(NCCL_LOG_INFO, (NCCL_INIT | NCCL_NET) as _, text),
        Level::DEBUG => logger.write_message(NCCL_LOG_INFO, NCCL_NET as _, text),
        Level::TRACE => logger.write_message(NCCL_LOG_TRACE, NCCL_NET as _, text),
    }
    is_printed && (level != Level::ERROR || is_nccl_log_stderr())
}

impl Subscriber for NcclSubscriber {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= get_max_level()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(get_max_level())
    }

    fn event(&self, event: &Event<'_>) {
        let (text, level) = (escape_control_chars(&format_event(event)), *event.metadata().level());
        if level == Level::WARN && !self.is_first_occurrence(&text) {
            return;
        }
        let logger = *LOGGER.lock();
        let is_printed = logger.is_some_and(|logger| log_to_nccl(logger, level, &text));
        if level <= Level::WARN && !is_printed {
            // A single write, so that the lines of ranks that share stderr do not interleave.
            _ = io::stderr().write_all((text + "\n").as_bytes());
        }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
