# Fashion-MNIST (Xiao, Rasul and Vollgraf), where `apt install dataset-fashion-mnist` puts it.
_target_: twinstep.data.images.arrays.Idx
root: /usr/share/datasets/fashion-mnist
classes: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
