//! The vertical axis of a plot.

/// An axis is logarithmic if its greatest value is more than this many times its least.
const LINEAR_RANGE: f64 = 50.0;

/// Round numbers that span some values.
pub(super) struct Scale {
    /// From the bottom of the axis to its top. There are at least two.
    pub ticks: Vec<f64>,
    pub is_logarithmic: bool,
}

impl Scale {
    pub fn spanning(values: &[f64]) -> Scale {
        let values = values.iter().copied().filter(|value| value.is_normal());
        let most = values.clone().reduce(f64::max).unwrap_or(1.0);
        let least = values.fold(most, f64::min);
        if most > LINEAR_RANGE * least {
            let powers = least.log10().floor() as i32..=most.log10().ceil() as i32;
            return Scale {
                ticks: powers.map(|it| 10f64.powi(it)).collect(),
                is_logarithmic: true,
            };
        }
        // The least of these steps that gets from 0 to `most` in five.
        let decade = 10f64.powf((most / 5.0).log10().floor());
        let mut steps = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * decade);
        let step = steps.find(|step| 5.0 * step >= most).unwrap_or(10.0 * decade);
        let ticks = (0..=(most / step).ceil() as usize).map(|at| at as f64 * step);
        Scale { ticks: ticks.collect(), is_logarithmic: false }
    }

    /// How far up the axis a value lies, from 0 to 1.
    pub fn height(&self, value: f64) -> f64 {
        let place = |value: f64| if self.is_logarithmic { value.log10() } else { value };
        let (bottom, top) = (place(self.ticks[0]), place(self.ticks[self.ticks.len() - 1]));
        ((place(value) - bottom) / (top - bottom)).clamp(0.0, 1.0)
    }
}

/// A round number in few characters, such as `0.5` or `20k`.
pub(super) fn tick_label(value: f64) -> String {
    let mut units = [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter();
    let (unit, suffix) = units.find(|&(unit, _)| value >= unit).unwrap_or((1.0, ""));
    // The narrower type drops the error of the multiplication that gave the tick.
    format!("{}{suffix}", (value / unit) as f32)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(scale: &Scale) -> Vec<String> {
        scale.ticks.iter().copied().map(tick_label).collect()
    }

    #[test]
    fn near_values_get_even_steps_from_zero() {
        let scale = Scale::spanning(&[0.1, 0.33]);
        assert_eq!(labels(&scale), ["0", "0.1", "0.2", "0.3", "0.4"]);
        assert!((scale.height(0.1) - 0.25).abs() < 1e-12);
        assert_eq!(labels(&Scale::spanning(&[])).last().unwrap(), "1");
    }

    #[test]
    fn distant_values_get_powers_of_ten() {
        let scale = Scale::spanning(&[30.0, 70_000.0]);
        assert_eq!(labels(&scale), ["10", "100", "1k", "10k", "100k"]);
        assert!((scale.height(1000.0) - 0.5).abs() < 1e-12);
    }
}
