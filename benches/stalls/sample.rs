//! One measurement, which a host process prints and the parent process collects.

use std::time::Duration;

use rustnet_test::Output;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub row: String,
    pub result: SampleResult,
    pub duration: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum SampleResult {
    Recovered,
    Error,
    TimedOut,
}

impl Sample {
    pub fn print_sample(&self) {
        println!("{}", serde_json::to_string(self).unwrap());
    }

    /// Returns the samples that `outputs` printed.
    pub fn parse_samples(outputs: &[Output]) -> impl Iterator<Item = Self> {
        let lines = outputs.iter().flat_map(|host| host.stdout.lines());
        // NCCL's buffered log may have written a partial line before the sample.
        lines.filter_map(|line| serde_json::from_str(&line[line.rfind("{\"row")?..]).ok())
    }

    pub fn format_duration(&self) -> String {
        match self.duration.as_millis() {
            ..1000 => format!("{} ms", self.duration.as_millis()),
            _ => format!("{:.1} s", self.duration.as_secs_f64()),
        }
    }
}

/// Skips NCCL's exit handlers, which block forever while its port recovery has open connections.
pub fn exit_process_immediately() -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(0) }
}
