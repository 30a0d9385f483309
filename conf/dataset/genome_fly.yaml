# Built in: 5 Mb of fruit fly, whose last megabase is the test set.
_target_: twinstep_zoo.splice.FruitFly
test: ["chr2R:4000001-5000000"]
