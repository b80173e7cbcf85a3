//! Makes a team of threads from the core and this transport alone.

use std::sync::{Arc, Barrier, Mutex};

use ucc_core::config::Config;
use ucc_core::select::Layer;
use ucc_core::{Components, Context, Oob, Result, Team};

pub type Board = Arc<(Barrier, Mutex<Vec<Vec<u8>>>)>;

pub fn board(size: usize) -> Board {
    Arc::new((Barrier::new(size), Mutex::new(vec![Vec::new(); size])))
}

pub fn join(rank: usize, board: &Board, config: Config) -> Team {
    let components = Components {
        transports: vec![ucc_tl_shm::entry()],
        layers: vec![Layer { name: "basic", algorithms: ucc_plan::algorithms() }],
        settings: ucc_tl_shm::settings::SETTINGS.to_vec(),
        ..Components::default()
    };
    let mut meeting = Meeting { rank, board: board.clone() };
    let context = Context::connect(config, components, &mut meeting).unwrap();
    context.team(&Vec::from_iter(0..meeting.size()), 0).unwrap()
}

struct Meeting {
    rank: usize,
    board: Board,
}

impl Oob for Meeting {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.board.1.lock().unwrap().len()
    }

    fn start(&mut self, mine: &[u8]) -> Result<()> {
        self.board.0.wait();
        self.board.1.lock().unwrap()[self.rank] = mine.to_vec();
        self.board.0.wait();
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<Vec<u8>>> {
        Ok(Some(self.board.1.lock().unwrap().concat()))
    }
}
