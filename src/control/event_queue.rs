//! Passes events from the reactor thread to the thread that polls a connection's manager.

use std::collections::VecDeque;
use std::sync::OnceLock;
use std::task::Waker;

use crate::sync::Mutex;

/// A FIFO of events that wakes its consumer.
pub struct EventQueue<T> {
    state: Mutex<QueueState<T>>,
    /// Why this process cannot accept a socket.
    pub accept_error: OnceLock<String>,
}

struct QueueState<T> {
    events: VecDeque<T>,
    waker: Option<Waker>,
}

impl<T> Default for EventQueue<T> {
    fn default() -> Self {
        let queue_state = QueueState { events: VecDeque::new(), waker: None };
        Self { state: Mutex::new(queue_state), accept_error: OnceLock::new() }
    }
}

impl<T> EventQueue<T> {
    /// Appends `event`, and wakes the consumer if it has set a waker.
    pub fn push(&self, event: T) {
        let mut queue_state = self.state.lock();
        queue_state.events.push_back(event);
        if let Some(waker) = &queue_state.waker {
            waker.wake_by_ref();
        }
    }

    /// Wakes the consumer with no event.
    pub fn wake_consumer(&self) {
        self.state.lock().waker.iter().for_each(Waker::wake_by_ref);
    }

    /// Removes the oldest event.
    pub fn pop(&self) -> Option<T> {
        self.state.lock().events.pop_front()
    }

    /// Sets the waker for later pushes. Events that are already queued do not wake it.
    pub fn set_waker(&self, waker: Waker) {
        self.state.lock().waker = Some(waker);
    }
}
