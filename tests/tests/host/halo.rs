//! The halo exchange, against tiles cut straight from the image.

use ucc::ErrorKind;
use ucc::halo::{HaloExchange, Tiling};
use ucc_tests::Ranks;

/// What a halo cell holds until it is received.
const UNSET: [u8; 3] = [0xff; 3];

/// A rank's padded tile in round `round`, with or without its neighbours' cells.
fn tile(tiling: &Tiling, image: [usize; 2], rank: usize, round: u8, whole: bool) -> Vec<[u8; 3]> {
    let (own, [planes, rows, columns]) = (tiling.tile(rank), tiling.padded_shape(rank));
    let halo = [(rows - own.rows.len()) / 2, (columns - own.columns.len()) / 2];
    let cell = |at: usize| {
        let row = (own.rows.start + at / columns % rows).wrapping_sub(halo[0]);
        let column = (own.columns.start + at % columns).wrapping_sub(halo[1]);
        let is_own = own.rows.contains(&row) && own.columns.contains(&column);
        let is_known = is_own || (whole && row < image[0] && column < image[1]);
        let plane = (at / columns / rows) as u8;
        if is_known { [row as u8, column as u8, 16 * round + plane] } else { UNSET }
    };
    (0..planes * rows * columns).map(cell).collect()
}

#[test]
fn halos_of_any_width_arrive_on_uneven_tiles() {
    Ranks::new(6).run(|context| {
        let (world, image) = (context.world(), [13, 11]);
        for grid in [[2, 3], [3, 2], [1, 6], [6, 1]] {
            for halo in [[1, 1], [0, 2], [3, 0], [0, 0], [5, 7], [20, 20]] {
                let tiling = Tiling::new(image, grid, halo, 3)?;
                let mut exchange = HaloExchange::new(world, &tiling, None)?;
                for round in 0..3 {
                    let mut cells = tile(&tiling, image, world.rank(), round, false);
                    exchange.exchange(&mut cells)?;
                    let expected = tile(&tiling, image, world.rank(), round, true);
                    assert_eq!(cells, expected, "grid {grid:?}, halo {halo:?}");
                }
            }
        }
        Ok(())
    });
}

#[test]
fn two_exchanges_may_start_in_any_order() {
    Ranks::new(2).run(|context| {
        let (world, image) = (context.world(), [4, 4]);
        let (tiling, rank) = (Tiling::new(image, [1, 2], [1, 1], 1)?, world.rank());
        let exchange = || HaloExchange::new(world, &tiling, None);
        let mut exchanges = [exchange()?, exchange()?];
        let mut tiles = [0, 1].map(|round| tile(&tiling, image, rank, round, false));
        for which in [rank, 1 - rank] {
            exchanges[which].pack(&tiles[which])?;
            exchanges[which].start()?;
        }
        for (round, (exchange, cells)) in (0..).zip(exchanges.iter_mut().zip(&mut tiles)) {
            exchange.unpack(cells)?;
            assert_eq!(*cells, tile(&tiling, image, rank, round, true));
        }
        Ok(())
    });
}

#[test]
fn misuse_is_refused_and_leaves_the_exchange_usable() {
    let refusal = |result: ucc::Result<()>| {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        error.to_string()
    };
    assert!(refusal(Tiling::new([2, 8], [3, 1], [1, 1], 1).map(drop)).contains("too small"));
    assert!(refusal(Tiling::new([2, 8], [0, 1], [1, 1], 1).map(drop)).contains("at least one"));
    assert!(refusal(Tiling::new([2, 8], [1, 1], [usize::MAX, 1], 1).map(drop)).contains("beyond"));
    Ranks::new(1).run(|context| {
        let exchange = |grid| {
            HaloExchange::<f32>::new(context.world(), &Tiling::new([2, 2], grid, [1, 1], 1)?, None)
        };
        assert!(refusal(exchange([1, 2]).map(drop)).contains("2 tiles"));
        let (mut exchange, mut cells) = (exchange([1, 1])?, [1.0; 16]);
        assert!(refusal(exchange.pack(&cells[..15])).contains("1 x 4 x 4"));
        assert!(refusal(exchange.start()).contains("packed before"));
        assert!(refusal(exchange.unpack(&mut cells)).contains("not been started"));
        exchange.pack(&cells)?;
        exchange.start()?;
        assert!(refusal(exchange.pack(&cells)).contains("unpacked before"));
        exchange.unpack(&mut cells)
    });
}
