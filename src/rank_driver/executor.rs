//! Runs one step at a time on all ranks of this process.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use crate::sys::cuda::PrimaryContext;
use crate::sys::process;

/// Runs a step on each local rank, in the GPU's primary context.
pub struct RankExecutor {
    /// The context of every local rank.
    pub context: PrimaryContext,
    /// The subject of an error message, such as `tuning`.
    pub activity_name: &'static str,
    /// The process exits if one step takes longer.
    pub step_timeout: Duration,
}

impl RankExecutor {
    /// Runs `execute_step` on one thread for each of `ranks`, and returns when all have finished, since a
    /// later CUDA call could otherwise wait for a kernel that waits for this rank. A failure exits
    /// the process, because the other ranks would block indefinitely.
    pub fn run_step<R: Send, T: Send>(
        &self,
        ranks: impl IntoIterator<Item = R>,
        step_name: &str,
        execute_step: impl Fn(R) -> Result<T> + Sync,
    ) -> Vec<T> {
        let exit_with_error = |reason: &str| -> ! {
            let activity = self.activity_name;
            _ = writeln!(io::stderr(), "rustnet: {activity} stopped at {step_name}: {reason}");
            process::exit_process_immediately()
        };
        // Nothing is sent: the channel disconnects when every thread has dropped its sender.
        let (exit_sender, exit_receiver) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for rank in ranks {
                let (execute_step, exit_sender) = (&execute_step, exit_sender.clone());
                threads.push(scope.spawn(move || {
                    let _exit_sender = exit_sender;
                    match self.context.run_in_context(|| execute_step(rank)) {
                        Ok(Ok(value)) => value,
                        Ok(Err(error)) => exit_with_error(&format!("{error:#}")),
                        Err(error) => exit_with_error(&error.to_string()),
                    }
                }));
            }
            drop(exit_sender);
            if exit_receiver.recv_timeout(self.step_timeout) == Err(RecvTimeoutError::Timeout) {
                let timeout_seconds = self.step_timeout.as_secs();
                exit_with_error(&format!(
                    "not finished within --timeout {timeout_seconds}. Another rank may have failed"
                ));
            }
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|_| exit_with_error("a panic")))
                .collect()
        })
    }
}
