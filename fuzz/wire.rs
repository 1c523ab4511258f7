//! Parses arbitrary bytes as a handle, a socket handshake and control frames. `docs/security.md`
//! has the command.

#![no_main]

#[path = "../tests/fabric/wire.rs"]
mod wire;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| wire::check_invariants(bytes));
