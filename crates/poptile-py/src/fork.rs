//! Working in a forked process, as `multiprocessing` makes.
//!
//! A child has none of its parent's threads, so work given to rayon's global pool would never end.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use poptile::{Error, ThreadPool, ThreadPoolBuilder};

static FIRST_PROCESS: OnceLock<u32> = OnceLock::new();

/// The pool of a forked process, and which process that is.
static POOL: Mutex<Option<(u32, Arc<ThreadPool>)>> = Mutex::new(None);

/// Does `work` with threads that this process has.
pub fn with_own_threads<T: Send>(
    work: impl FnOnce() -> poptile::Result<T> + Send,
) -> poptile::Result<T> {
    let process = std::process::id();
    if *FIRST_PROCESS.get_or_init(|| process) == process {
        work()
    } else {
        pool_of(process)?.install(work)
    }
}

fn pool_of(process: u32) -> poptile::Result<Arc<ThreadPool>> {
    let mut current = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, pool)) = current.as_ref().filter(|(owner, _)| *owner == process) {
        return Ok(pool.clone());
    }
    let pool = ThreadPoolBuilder::new().build();
    let pool =
        Arc::new(pool.map_err(|error| Error::limit(format!("cannot start threads: {error}")))?);
    // Dropping a parent's pool would take locks that its threads may have held at the fork.
    std::mem::forget(current.replace((process, pool.clone())));
    Ok(pool)
}
