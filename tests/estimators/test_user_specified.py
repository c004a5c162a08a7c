"""Models with user-specified coefficients."""

from oracles import assert_close

import fitline as fl


def test_line_accepts_coefficient_names_of_fitted_model(frame):
    model = fl.fit(frame, "log(y) ~ log(a) + b^2 + a:zone + C(rooms)")
    user_specified_model = fl.line(model.coef, target="log(y)")
    assert_close(user_specified_model.predict(frame), model.predict(frame))
