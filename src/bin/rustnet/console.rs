//! Progress and diagnostic output that survives a closed pipe.
//!
//! `println!` and `eprintln!` panic when a write fails, and a panic inside the plugin's log
//! callback aborts the process. These macros ignore the error. A subcommand writes its results
//! with `writeln!` instead, and reports a failure.

/// Like `println!`, but ignores a write error.
macro_rules! print_status {
    ($($argument:tt)*) => {{
        use std::io::Write as _;
        _ = writeln!(std::io::stdout(), $($argument)*);
    }};
}

/// Like `eprintln!`, but ignores a write error.
macro_rules! print_diagnostic {
    ($($argument:tt)*) => {{
        use std::io::Write as _;
        _ = writeln!(std::io::stderr(), $($argument)*);
    }};
}

pub(crate) use {print_diagnostic, print_status};
