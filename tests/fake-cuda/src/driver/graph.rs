//! Captured graphs, and the objects they own. A replay runs one node at a time, in a random order
//! that keeps their dependencies.

use super::abi::{Out, Table};
use super::calls::call;
use super::error::{Code, ensure, invalid, valid};
use super::queue::{Gpu, Work};
use super::stream::{self, HostFunction, run_host_function};
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

#[derive(Clone)]
struct Node {
    work: Work,
    dependencies: usize,
    dependents: Vec<usize>,
}

#[derive(Default)]
pub struct Graph {
    nodes: Mutex<Vec<Node>>,
    objects: Mutex<Vec<Arc<UserObject>>>,
}

pub struct Executable {
    nodes: Vec<Node>,
    _objects: Vec<Arc<UserObject>>,
}

struct UserObject {
    destroy: HostFunction,
    argument: usize,
    /// Those of the caller. Graphs hold an `Arc`.
    references: AtomicU32,
}

pub static GRAPHS: Table<Graph> = Table::new();
pub static EXECUTABLES: Table<Executable> = Table::new();
static OBJECTS: Table<UserObject> = Table::new();

impl Graph {
    /// Returns the node's index.
    pub fn add(&self, work: Work, dependencies: BTreeSet<usize>) -> usize {
        let mut nodes = self.nodes.lock().unwrap();
        let index = nodes.len();
        dependencies.iter().for_each(|&earlier| nodes[earlier].dependents.push(index));
        nodes.push(Node { work, dependencies: dependencies.len(), dependents: Vec::new() });
        index
    }

    pub fn node_count(&self) -> usize {
        self.nodes.lock().unwrap().len()
    }
}

impl Executable {
    fn replay(&self, gpu: &mut Gpu) {
        let mut missing = Vec::from_iter(self.nodes.iter().map(|node| node.dependencies));
        let mut ready = Vec::from_iter((0..missing.len()).filter(|&node| missing[node] == 0));
        while !ready.is_empty() {
            let node = &self.nodes[ready.swap_remove(gpu.below(ready.len() as u64) as usize)];
            gpu.run(&node.work);
            for &later in &node.dependents {
                missing[later] -= 1;
                ready.extend((missing[later] == 0).then_some(later));
            }
        }
    }
}

impl Drop for UserObject {
    fn drop(&mut self) {
        let (destroy, argument) = (self.destroy, self.argument);
        std::thread::spawn(move || run_host_function(destroy, argument));
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphGetNodes(graph: usize, nodes: usize, count: Out<usize>) -> u32 {
    call("cuGraphGetNodes", || {
        ensure(nodes == 0, Code::NotSupported, "the stand-in only counts nodes")?;
        count.set(GRAPHS.get(graph)?.node_count())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(out: Out<usize>, graph: usize, _flags: u64) -> u32 {
    call("cuGraphInstantiate", || {
        super::context::current()?;
        let graph = GRAPHS.get(graph)?;
        let nodes = graph.nodes.lock().unwrap().clone();
        let _objects = graph.objects.lock().unwrap().clone();
        out.set(EXECUTABLES.add(Executable { nodes, _objects }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(executable: usize, stream: usize) -> u32 {
    call("cuGraphUpload", || EXECUTABLES.get(executable).and(stream::for_work(stream)).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: usize, stream: usize) -> u32 {
    call("cuGraphLaunch", || {
        let (executable, stream) = (EXECUTABLES.get(executable)?, stream::for_work(stream)?);
        stream.refuse_in_capture()?;
        stream.submit(move |gpu| {
            executable.replay(gpu);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: usize) -> u32 {
    call("cuGraphExecDestroy", || EXECUTABLES.remove(executable).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: usize) -> u32 {
    call("cuGraphDestroy", || GRAPHS.remove(graph).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectCreate(
    out: Out<usize>,
    argument: usize,
    destroy: Option<HostFunction>,
    references: u32,
    flags: u32,
) -> u32 {
    call("cuUserObjectCreate", || {
        valid(references > 0 && flags == 1, "it needs a reference and NO_DESTRUCTOR_SYNC")?;
        let destroy = destroy.ok_or(invalid("the destructor is NULL"))?;
        out.set(OBJECTS.add(UserObject { destroy, argument, references: references.into() }))
    })
}

fn release(handle: usize, count: u32) -> super::error::Result {
    let references = &OBJECTS.get(handle)?.references;
    let before = references.fetch_update(SeqCst, SeqCst, |held| held.checked_sub(count));
    if before.map_err(|_| invalid("the caller holds fewer references"))? == count {
        OBJECTS.remove(handle)?;
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectRelease(handle: usize, count: u32) -> u32 {
    call("cuUserObjectRelease", || release(handle, count))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphRetainUserObject(graph: usize, handle: usize, count: u32, flags: u32) -> u32 {
    const MOVE: u32 = 1;
    call("cuGraphRetainUserObject", || {
        valid((1..=i32::MAX as u32).contains(&count) && flags <= MOVE, "bad count or flags")?;
        GRAPHS.get(graph)?.objects.lock().unwrap().push(OBJECTS.get(handle)?);
        if flags == MOVE { release(handle, count) } else { Ok(()) }
    })
}
