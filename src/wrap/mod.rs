//! rustnet in front of another net plugin: see `docs/wrapping.md`.
//!
//! The vendor's contexts, comms, memory handles and requests pass unchanged, since its CollNet and
//! GIN may be handed them too. What rustnet records about them is in tables beside the calls.

mod comm;
mod counters;
#[allow(unsafe_code)]
mod library;
mod plugin;
mod pointer_map;
mod registrations;
mod requests;

pub use library::find_symbol_of_loading_library;
use once_cell::race::OnceBox;
pub use plugin::WrappedPlugin;
pub use registrations::PendingRegistration;
pub use requests::{BufferArg, PostArguments, complete_request, fail_request, post_request};

use crate::compat::wrap_decision::{WrapDecision, decide_wrapping};
use crate::config::Settings;
use crate::error::Error;

/// Not a `OnceLock`. The initializer calls `dlopen`, so a thread that waited for it inside `dlsym`
/// would hold the loader's lock that the initializer needs.
static SELECTION: OnceBox<TransportSelection> = OnceBox::new();

/// The transport of this process.
#[allow(clippy::large_enum_variant)]
pub enum TransportSelection {
    /// rustnet's own.
    Native,
    /// That of the wrapped plugin.
    Wrapped(WrappedPlugin),
    /// None, because a plugin had to be wrapped and cannot be.
    Failed(Error),
}

/// Decides at the first call whether to wrap, and loads the library if so. `abi_version` is that of
/// the net table which NCCL is looking up.
pub fn select_transport(abi_version: u32) -> &'static TransportSelection {
    SELECTION.get_or_init(|| {
        // Not `get_settings`: NCCL up to 2.21 opens its plugin before the job has set every variable.
        let settings = Settings::from_environment();
        Box::new(match decide_wrapping(&settings) {
            WrapDecision::Native(_) => TransportSelection::Native,
            WrapDecision::Wrapped { library, reason } => {
                WrappedPlugin::load_plugin(&library, reason, &settings, abi_version)
                    .map_or_else(TransportSelection::Failed, TransportSelection::Wrapped)
            }
        })
    })
}

/// Returns the selection, once NCCL has looked up a net table.
#[inline]
pub fn get_selection() -> Option<&'static TransportSelection> {
    SELECTION.get()
}

/// Returns the wrapped plugin, once NCCL has looked up a net table.
#[inline]
pub fn get_wrapped_plugin() -> Option<&'static WrappedPlugin> {
    match get_selection()? {
        TransportSelection::Wrapped(plugin) => Some(plugin),
        TransportSelection::Native | TransportSelection::Failed(_) => None,
    }
}

/// Publishes the final statistics. Register it with `atexit`.
pub extern "C" fn publish_exit() {
    _ = crate::thread::catch_panic(|| {
        get_wrapped_plugin().inspect(|plugin| plugin.publish_exit());
        Ok(())
    });
}
