//! The library's modules form layers, and no import cycle joins its files.
//!
//! `docs/architecture.md` describes the layers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, UseTree};

/// Lowest first. A module imports only from lower layers and its own.
const LAYERS: [&[&str]; 9] = [
    &["sys", "config"],
    &["error", "os_error", "log", "thread", "sync", "compat", "host", "launcher"],
    &["wire", "netif", "gpu_memory"],
    &["ib", "control", "stats", "tuner"],
    &["safety", "transport", "profiler"],
    &["device", "memory"],
    &["connection", "path_selection"],
    &["plugin", "wrap"],
    &["abi", "rank_driver"],
];

type ModulePath = Vec<String>;
/// For each module, the paths that it names, relative to the crate root.
type ImportGraph = BTreeMap<ModulePath, BTreeSet<ModulePath>>;

struct ImportCollector {
    module: ModulePath,
    imports: BTreeSet<ModulePath>,
}

impl ImportCollector {
    fn add_path(&mut self, segments: &[String]) {
        let mut resolved_path = self.module.clone();
        for segment in segments {
            match segment.as_str() {
                "crate" => resolved_path.clear(),
                "super" => _ = resolved_path.pop(),
                "self" => {}
                _ => resolved_path.push(segment.clone()),
            }
        }
        self.imports.insert(resolved_path);
    }

    fn add_use_tree(&mut self, prefix: &[String], tree: &UseTree) {
        let append_segment = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add_use_tree(&append_segment(&path.ident), &path.tree),
            UseTree::Name(name) => self.add_path(&append_segment(&name.ident)),
            UseTree::Rename(rename) => self.add_path(&append_segment(&rename.ident)),
            UseTree::Glob(_) => self.add_path(prefix),
            UseTree::Group(group) => {
                group.items.iter().for_each(|item| self.add_use_tree(prefix, item));
            }
        }
    }
}

impl Visit<'_> for ImportCollector {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use_tree(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments =
            Vec::from_iter(path.segments.iter().map(|segment| segment.ident.to_string()));
        if segments.len() > 1 && matches!(segments[0].as_str(), "crate" | "super") {
            self.add_path(&segments);
        }
        visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        self.module.push(item.ident.to_string());
        visit::visit_item_mod(self, item);
        self.module.pop();
    }
}

fn collect_imports(module: ModulePath, source: &str) -> BTreeSet<ModulePath> {
    let mut collector = ImportCollector { module, imports: BTreeSet::new() };
    collector.visit_file(&syn::parse_file(source).unwrap());
    collector.imports
}

fn read_directory(directory: &Path, parent: &[String], graph: &mut ImportGraph) {
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        let stem = path.file_stem().unwrap().to_str().unwrap();
        let child = [parent, &[stem.to_owned()]].concat();
        if path.is_dir() && stem != "bin" {
            read_directory(&path, &child, graph);
        } else if path.extension().is_some_and(|extension| extension == "rs") && stem != "lib" {
            let module = if stem == "mod" { parent.to_vec() } else { child };
            let imports = collect_imports(module.clone(), &fs::read_to_string(&path).unwrap());
            graph.insert(module, imports);
        }
    }
}

fn read_import_graph() -> ImportGraph {
    let mut graph = ImportGraph::new();
    read_directory(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut graph);
    graph
}

fn find_upward_imports(graph: &ImportGraph) -> Vec<String> {
    let find_layer_index = |name: &str| LAYERS.iter().position(|layer| layer.contains(&name));
    let mut violations = Vec::new();
    for (module, imports) in graph {
        let layer =
            find_layer_index(&module[0]).unwrap_or_else(|| panic!("{} has no layer", module[0]));
        // An item of the crate root is in no layer, and counts as above all of them.
        let is_allowed = |import: &ModulePath| {
            import
                .first()
                .and_then(|name| find_layer_index(name))
                .is_some_and(|import_layer_index| import_layer_index <= layer)
        };
        for import in imports.iter().filter(|import| !is_allowed(import)) {
            violations.push(format!("{} imports {}", module.join("::"), import.join("::")));
        }
    }
    violations
}

/// Returns each import that lies on a cycle of modules with one parent. An import counts for the
/// two ancestors that are siblings, so `a::x` importing `b::y` is an edge from `a` to `b`.
fn find_cyclic_imports(graph: &ImportGraph) -> Vec<String> {
    let mut edges = ImportGraph::new();
    for (module, imports) in graph {
        for import in imports {
            let depth = module
                .iter()
                .zip(import)
                .take_while(|(module_segment, import_segment)| module_segment == import_segment)
                .count();
            if let (Some(importer), Some(imported_module)) =
                (module.get(..=depth), import.get(..=depth))
            {
                edges.entry(importer.to_vec()).or_default().insert(imported_module.to_vec());
            }
        }
    }
    let is_reachable = |importer: &ModulePath, target: &ModulePath| {
        let (mut pending_modules, mut visited_modules) = (vec![importer], BTreeSet::new());
        while let Some(module) = pending_modules.pop() {
            if visited_modules.insert(module) {
                pending_modules.extend(edges.get(module).into_iter().flatten());
            }
        }
        visited_modules.contains(target)
    };
    let mut violations = Vec::new();
    for (importer, targets) in &edges {
        for imported_module in
            targets.iter().filter(|target_module| is_reachable(target_module, importer))
        {
            violations.push(format!(
                "{} imports {}",
                importer.join("::"),
                imported_module.join("::")
            ));
        }
    }
    violations
}

#[test]
fn no_module_imports_a_higher_layer() {
    let violations = find_upward_imports(&read_import_graph());
    assert!(violations.is_empty(), "upward imports:\n{}", violations.join("\n"));
}

#[test]
fn no_import_cycle_exists() {
    let violations = find_cyclic_imports(&read_import_graph());
    assert!(violations.is_empty(), "imports on a cycle:\n{}", violations.join("\n"));
}

#[test]
fn injected_violations_are_reported() {
    let sources = [
        ("sys::a", "use super::{b::B, c::C};"),
        ("sys::b", "fn run() { crate::sys::a::run() }"),
        ("sys::c", "use crate::{config, plugin::Plugin};"),
    ];
    let graph = ImportGraph::from(sources.map(|(name, source)| {
        let module = Vec::from_iter(name.split("::").map(String::from));
        (module.clone(), collect_imports(module, source))
    }));
    assert_eq!(find_upward_imports(&graph), ["sys::c imports plugin::Plugin"]);
    assert_eq!(find_cyclic_imports(&graph), ["sys::a imports sys::b", "sys::b imports sys::a"]);
}
