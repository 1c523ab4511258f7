//! Sets the soname and the symbol versions of libibverbs, which callers pass to `dlvsym`.

fn main() {
    // GNU ld accepts no version script in addition to the one that rustc generates.
    println!("cargo::rustc-cdylib-link-arg=-fuse-ld=lld");
    println!(
        "cargo::rustc-cdylib-link-arg=-Wl,--version-script={}/versions.map",
        env!("CARGO_MANIFEST_DIR")
    );
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libibverbs.so.1,-z,nodelete");
    println!("cargo::rerun-if-changed=versions.map");
}
