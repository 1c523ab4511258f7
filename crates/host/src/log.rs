//! The logger that is passed to plugins. It keeps every record, regardless of `NCCL_DEBUG`.

use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::sync::OnceLock;

use parking_lot::Mutex;
use rustnet_bindings::nccl::{NCCL_LOG_WARN, ncclDebugLogger_t};

/// One call of the logger.
#[derive(Clone, Debug)]
pub struct LogRecord {
    /// An `NCCL_LOG_*` value.
    pub level: c_int,
    /// NCCL's subsystem flags.
    pub subsystems: c_ulong,
    /// The formatted message.
    pub text: String,
}

impl LogRecord {
    /// Whether the level is `NCCL_LOG_WARN`.
    pub fn is_warning(&self) -> bool {
        self.level == NCCL_LOG_WARN
    }
}

static RECORDS: Mutex<Vec<LogRecord>> = Mutex::new(Vec::new());
static RETAINED_TEXT: OnceLock<&str> = OnceLock::new();
static ECHO_CALLBACK: OnceLock<fn(&LogRecord)> = OnceLock::new();

/// Returns every record of this process.
pub fn get_records() -> Vec<LogRecord> {
    RECORDS.lock().clone()
}

/// Returns the records that contain `text`.
pub fn find_records(text: &str) -> Vec<LogRecord> {
    RECORDS.lock().iter().filter(|record| record.text.contains(text)).cloned().collect()
}

/// From now on keeps only the newest record that contains `text`, so that the log does not grow.
/// Only the first call has an effect.
pub fn retain_last_record(text: &'static str) {
    RETAINED_TEXT.get_or_init(|| text);
}

/// Also passes each later record to `callback`. Only the first call has an effect. The callback
/// runs inside a C function, so a panic in it aborts the process.
pub fn set_echo_callback(callback: fn(&LogRecord)) {
    ECHO_CALLBACK.get_or_init(|| callback);
}

/// Returns the text that `ncclGetLastError` would return.
pub(crate) fn get_last_warning() -> Option<String> {
    RECORDS.lock().iter().rfind(|record| record.is_warning()).map(|record| record.text.clone())
}

pub(crate) const LOGGER: ncclDebugLogger_t = Some(rustnet_host_log);

unsafe extern "C" {
    fn rustnet_host_log(
        level: c_int,
        subsystems: c_ulong,
        file: *const c_char,
        line: c_int,
        format: *const c_char,
        ...
    );
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rustnet_host_record(level: c_int, subsystems: c_ulong, text: *const c_char) {
    // SAFETY: log.c passes the string that `vsnprintf` has just terminated.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned();
    let record = LogRecord { level, subsystems, text };
    if let Some(callback) = ECHO_CALLBACK.get() {
        callback(&record);
    }
    match RETAINED_TEXT.get() {
        None => RECORDS.lock().push(record),
        Some(text) if record.text.contains(text) => *RECORDS.lock() = vec![record],
        Some(_) => {}
    }
}
