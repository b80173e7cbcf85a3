//! The model's shape: which rank holds which table, and how large the MLP layers are.

use std::ops::Range;

use clap::{Args, ValueEnum};

use crate::cli::{at_least, count};
use crate::error::{Result, refuse};
use crate::workloads::product;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct Architecture {
    /// The width of all embeddings, or of each table's, as in 64-32-16
    #[arg(long, default_value = "4", value_delimiter = '-', value_parser = at_least::<1>, action = clap::ArgAction::Set)]
    arch_sparse_feature_size: Vec<usize>,

    /// The rows of each table
    #[arg(long, default_value = "4-3-2", value_delimiter = '-', value_parser = at_least::<1>, action = clap::ArgAction::Set)]
    arch_embedding_size: Vec<usize>,

    /// The widths of the bottom MLP, from its input on
    #[arg(long, default_value = "4-3-2", value_delimiter = '-', value_parser = at_least::<1>, action = clap::ArgAction::Set)]
    arch_mlp_bot: Vec<usize>,

    /// The widths of the top MLP, after the input that the interaction gives it
    #[arg(long, default_value = "4-2-1", value_delimiter = '-', value_parser = at_least::<1>, action = clap::ArgAction::Set)]
    arch_mlp_top: Vec<usize>,

    /// Project the interaction to this width for each feature, unless it is 0
    #[arg(long, default_value_t = 0, value_parser = count)]
    arch_project_size: usize,

    /// How the features interact
    #[arg(long, default_value = "dot")]
    arch_interaction_op: Interaction,

    /// Include each feature's dot product with itself
    #[arg(long)]
    arch_interaction_itself: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Interaction {
    Dot,
    Cat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Table {
    pub rows: usize,
    pub width: usize,
}

#[derive(Debug)]
pub struct Model {
    pub tables: Vec<Table>,
    /// The number of weights in each layer.
    pub top: Vec<usize>,
    pub bottom: Vec<usize>,
}

impl Architecture {
    pub fn model(&self) -> Result<Model> {
        let (rows, widths) = (&self.arch_embedding_size, &self.arch_sparse_feature_size);
        if widths.len() != 1 && widths.len() != rows.len() {
            let (widths, tables) = (widths.len(), rows.len());
            refuse!("--arch-sparse-feature-size has {widths} widths for {tables} tables");
        }
        let table =
            |(&rows, &width)| product("a table", &[rows, width]).map(|_| Table { rows, width });
        let tables = rows.iter().zip(widths.iter().cycle()).map(table).collect::<Result<_>>()?;

        let (features, dense) = (rows.len() + 1, self.arch_mlp_bot[self.arch_mlp_bot.len() - 1]);
        product("the interaction", &[features, dense.max(self.arch_project_size)])?;
        let interactions = match (self.arch_project_size, self.arch_interaction_op) {
            (1.., _) => features * self.arch_project_size + dense,
            (_, Interaction::Cat) => features * dense,
            _ if self.arch_interaction_itself => features * (features + 1) / 2 + dense,
            _ => features * (features - 1) / 2 + dense,
        };
        let layers = |widths: &[usize]| -> Result<Vec<usize>> {
            widths.windows(2).map(|pair| product("an MLP layer", pair)).collect()
        };
        let top = layers(&[&[interactions], &self.arch_mlp_top[..]].concat())?;
        Ok(Model { tables, top, bottom: layers(&self.arch_mlp_bot)? })
    }
}

impl Model {
    /// The tables of `rank`. The first ranks hold one more, and the last may hold none.
    pub fn tables_of(&self, rank: usize, ranks: usize) -> Range<usize> {
        let tables = self.tables.len();
        let start = |rank: usize| rank * (tables / ranks) + rank.min(tables % ranks);
        start(rank)..start(rank + 1)
    }

    /// The widths of some tables together.
    pub fn width(&self, tables: Range<usize>) -> usize {
        self.tables[tables].iter().map(|table| table.width).sum()
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn model(flags: &str) -> Model {
        #[derive(Parser)]
        struct Flags {
            #[command(flatten)]
            architecture: Architecture,
        }
        Flags::parse_from(format!("dlrm {flags}").split_whitespace()).architecture.model().unwrap()
    }

    #[test]
    fn the_interaction_sets_the_first_top_layer() {
        assert_eq!((model("").top, model("").bottom), (vec![32, 8, 2], vec![12, 6]));
        assert_eq!(model("--arch-interaction-itself").top[0], 12 * 4);
        assert_eq!(model("--arch-interaction-op cat --arch-mlp-bot 9-5").top[0], 20 * 4);
        assert_eq!(model("--arch-project-size 7").top[0], 30 * 4);
    }

    #[test]
    fn tables_are_dealt_in_blocks() {
        let model = model("--arch-embedding-size 9-9-9-9-9 --arch-sparse-feature-size 1-2-4-8-16");
        assert_eq!([0, 1, 2].map(|rank| model.tables_of(rank, 3)), [0..2, 2..4, 4..5]);
        assert_eq!(model.tables_of(6, 7), 5..5);
        assert_eq!(model.width(2..4), 12);
    }
}
